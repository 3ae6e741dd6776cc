"""Where the entries of an uncompressed zip archive lie."""

import io
import struct
import zipfile
import zlib
from typing import Any

from ..errors import BadInputError
from ..storage import Range, Storage
from . import signatures

LOCAL_HEADER = b"PK\x03\x04"
LOCAL_HEADER_SIZE = 30
EDGE = 768  # a one-tensor archive's headers lie within this many bytes of its ends, so two reads are enough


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
