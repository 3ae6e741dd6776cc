"""Uncompressed zip archives: where entries lie in an existing one, and the layout of a new one."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from ..errors import BadInputError
from ..storage import Range, Storage
from ..tensors import Tensor
from . import signatures
from .segments import Crc, Segment, compact, size_of, total_size

LOCAL_HEADER = b"PK\x03\x04"
LOCAL_HEADER_SIZE = 30
ALIGNMENT = 64
ZIP64_FROM = 0xFFFFFFFF
EDGE = 768  # a one-tensor archive's headers lie within this many bytes of its ends, so two reads are enough
VERSION = 45
FLAGS = 0x0808  # UTF-8 names; the CRC follows the data
DATE = 0x21  # 1980-01-01, so that equal content gives equal files


class _Window(io.RawIOBase):
    """A range of a file as a seekable stream, with both its ends in memory."""

    def __init__(self, storage: Storage, span: Range) -> None:
        self._storage, self._span, self._position = storage, span, 0
        edge = min(EDGE, span.size)
        self._edges = {at: storage.read(span.file, span.start + at, edge) for at in (0, span.size - edge)}

    def read_at(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self._span.size - offset))
        for start, content in self._edges.items():
            if start <= offset and offset + size <= start + len(content):
                return content[offset - start : offset - start + size]
        return self._storage.read(self._span.file, self._span.start + offset, size) if size else b""

    def readinto(self, buffer: Any) -> int:
        content = self.read_at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position


class Archive:
    """A zip that fills `span`. Entries are named without the root folder that torch puts them in."""

    def __init__(self, storage: Storage, span: Range, where: str) -> None:
        self.where = where
        self._span = span
        self._window = _Window(storage, span)
        start = self._window.read_at(0, signatures.LONGEST)
        if not start.startswith(LOCAL_HEADER):
            kind = signatures.recognise(start) or "cut off, damaged or of another kind"
            raise BadInputError(f"{where} is not a torch.save archive. It is {kind}.")
        try:
            entries = zipfile.ZipFile(self._window).infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise self._damaged("its zip directory is missing or unreadable") from None
        self._entries = {entry.filename.partition("/")[2]: entry for entry in entries}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def locate(self, name: str) -> Range:
        if not (entry := self._entries.get(name)):
            raise self._damaged(f"it has no entry {name}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise BadInputError(f"{self.where} was compressed after it was saved. Save it again with torch.save.")
        # Only the local header knows the length of its own padding.
        header = self._window.read_at(entry.header_offset, LOCAL_HEADER_SIZE) if entry.header_offset >= 0 else b""
        if len(header) < LOCAL_HEADER_SIZE or not header.startswith(LOCAL_HEADER):
            raise self._damaged(f"the entry {name} is not where its directory says")
        start = self._span.start + entry.header_offset + LOCAL_HEADER_SIZE + sum(struct.unpack("<HH", header[26:]))
        if start + entry.file_size > self._span.stop:
            raise self._damaged(f"the entry {name} runs past its end")
        return Range(self._span.file, start, start + entry.file_size)

    def read(self, name: str) -> bytes:
        place = self.locate(name)
        content = self._window.read_at(place.start - self._span.start, place.size)
        if self._entries[name].CRC not in (0, zlib.crc32(content)):  # torch can be told to write zeros
            raise self._damaged(f"the entry {name} fails its CRC")
        return content

    def _damaged(self, cause: str) -> BadInputError:
        return BadInputError(f"{self.where} is cut off or damaged: {cause}. Download or copy it again.")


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
