"""The layout of a new uncompressed zip archive."""

import struct
import zlib
from collections.abc import Mapping

from ...tensors import Tensor
from ..segments import Crc, Segment, compact, size_of, total_size
from .zip_archive import ALIGNMENT, LOCAL_HEADER, LOCAL_HEADER_SIZE

ZIP64_FROM = 0xFFFFFFFF
VERSION = 45
FLAGS = 0x0808  # UTF-8 names; the CRC follows the data
DATE = 0x21  # 1980-01-01, so that equal content gives equal files


def layout(entries: Mapping[str, bytes | Tensor]) -> list[Segment]:
    """An archive whose entries start at multiples of 64, with each CRC after its data so that it can stream."""
    segments: list[Segment] = []
    placed: list[tuple[bytes, int, int]] = []
    position = 0
    for name, content in entries.items():
        encoded, size = name.encode(), size_of(content)
        header = _local_header(encoded, size, position)
        segments += [header, content, b"PK\x07\x08"]
        placed.append((encoded, position, len(segments) - 2))
        sizes = struct.pack("<QQ" if size >= ZIP64_FROM else "<II", size, size)
        segments += [_crc(segments, len(segments) - 2), sizes]
        position += total_size(segments[-5:])

    first = len(segments)
    for encoded, offset, index in placed:
        segments.append(b"PK\x01\x02" + struct.pack("<HHHHHH", VERSION, VERSION, FLAGS, 0, 0, DATE))
        segments += [_crc(segments, index), _directory_fields(encoded, size_of(segments[index]), offset)]
    return compact([*segments, _end_records(len(placed), position, total_size(segments[first:]))])


def _crc(segments: list[Segment], index: int) -> Segment:
    """The CRC of `segments[index]`, for use as the next segment."""
    content = segments[index]
    return struct.pack("<I", zlib.crc32(content)) if isinstance(content, bytes) else Crc(len(segments) - index)


def _local_header(name: bytes, size: int, position: int) -> bytes:
    # A zip64 field here tells streaming readers that the sizes after the data are 64 bits wide.
    extra = struct.pack("<HHQQ", 1, 16, 0, 0) if size >= ZIP64_FROM else b""
    padding = -(position + LOCAL_HEADER_SIZE + len(name) + len(extra) + 4) % ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    fields = struct.pack("<HHHHHIIIHH", VERSION, FLAGS, 0, 0, DATE, 0, 0, 0, len(name), len(extra))
    return LOCAL_HEADER + fields + name + extra


def _directory_fields(name: bytes, size: int, offset: int) -> bytes:
    wide = [value for value in (size, size, offset) if value >= ZIP64_FROM]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, offset = _narrow(size), _narrow(offset)
    return struct.pack("<IIHHHHHII", size, size, len(name), len(extra), 0, 0, 0, 0, offset) + name + extra


def _end_records(count: int, start: int, size: int) -> bytes:
    zip64 = b"PK\x06\x06" + struct.pack("<QHHIIQQQQ", 44, VERSION, VERSION, 0, 0, count, count, size, start)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, start + size, 1)
    few = min(count, 0xFFFF)
    return zip64 + locator + b"PK\x05\x06" + struct.pack("<HHHHIIH", 0, 0, few, few, _narrow(size), _narrow(start), 0)


def _narrow(value: int) -> int:
    return 0xFFFFFFFF if value >= ZIP64_FROM else value
