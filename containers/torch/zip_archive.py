"""Where the entries of an uncompressed zip archive lie."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise

from ...errors import BadInputError
from ...storage import Range, Storage
from ...storage.assumptions import Assumption
from ...storage.stated_crcs import Member
from .. import limits, signatures

LOCAL_HEADER = b"PK\x03\x04"
LOCAL_HEADER_SIZE = 30
DIRECTORY_RECORD = b"PK\x01\x02"
FOLDER = 0x10  # an attribute, for which torch reads no data
ENCRYPTED, UTF8_NAME = 0x41, 0x800  # flags
ALIGNMENT = 64
HAS_DESCRIPTOR, DESCRIPTOR_SIZES = 0x08, (16, 24)  # a flag, and the sizes of what then follows an entry's data
FEW_ENTRIES = 8  # an archive of one tensor has no more
NAMES_REMEMBERED = 1 << 16
EDGE = 768  # a one-tensor archive's headers lie within this many bytes of its ends, so two reads are enough


class _Tail(io.RawIOBase):
    """A range of a file as a seekable stream, with both its ends in memory."""

    def __init__(self, storage: Storage, span: Range, where: str) -> None:
        self._storage, self._span, self._where, self._position = storage, span, where, 0
        edge = min(EDGE, span.size)
        self._edges = {at: storage.read(span.file, span.start + at, edge) for at in (0, span.size - edge)}

    def read_at(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self._span.size - offset))
        for start, content in self._edges.items():
            if start <= offset and offset + size <= start + len(content):
                return content[offset - start : offset - start + size]
        return self._storage.read(self._span.file, self._span.start + offset, size) if size else b""

    def read(self, size: int = -1) -> bytes:
        """zipfile asks for its whole directory at once, and then makes an object of each record."""
        size = self._span.size - self._position if size < 0 else size
        limits.ZIP_DIRECTORY.require(size, self._where)
        content = self.read_at(self._position, size)
        limits.TENSORS.require(content.count(DIRECTORY_RECORD), self._where)
        self._position += len(content)
        return content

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
        self._storage, self._span = storage, span
        self._window = _Tail(storage, span, where)
        start = self._window.read_at(0, signatures.LONGEST)
        if not start.startswith(LOCAL_HEADER):
            kind = signatures.recognise(start) or "cut off, damaged or of another kind"
            raise BadInputError(f"{where} is not a torch.save archive. It is {kind}.")
        try:
            directory = zipfile.ZipFile(self._window)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise self._damaged("its zip directory is missing or unreadable") from None
        entries = directory.infolist()
        names = [entry.orig_filename for entry in entries]
        if len({name.lower() for name in names}) < len(names):  # torch ignores case, and may take either
            raise self._damaged("its zip directory lists an entry twice")
        root = names[0].partition("/")[0] + "/" if names else ""
        self._entries = {
            name.removeprefix(root): entry for name, entry in zip(names, entries, strict=True) if name.startswith(root)
        }
        starts = sorted(entry.header_offset for entry in entries)
        self._following = dict(pairwise([*starts, directory.start_dir]))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def locate(self, name: str) -> Range:
        """The entry's CRC is checked once all of this range has been read."""
        data = self._locate(name)
        self._storage.crcs.add(Member(data, self.where, name, self._entries[name].CRC))
        return data

    def _locate(self, name: str) -> Range:
        """Only an entry's local header knows the length of its padding, and on a server each would cost a request."""
        entry = self._entry(name)
        if self._span.file.is_local or not (self._is_aligned and (start := self._likely_start(entry))):
            return self._locate_exactly(name)
        header, data = self._range(entry.header_offset, start), self._range(start, start + entry.file_size)
        self._storage.assumptions.add(Assumption(header, data, _header_test(_spelling(entry))))
        return data

    @cached_property
    def _is_aligned(self) -> bool:
        """In an archive that another tool packed, some entries look aligned by chance, but not all of many."""
        return len(self._entries) > FEW_ENTRIES and all(map(self._likely_start, self._entries.values()))

    def _likely_start(self, entry: zipfile.ZipInfo) -> int | None:
        """torch aligns the data, and ends it just before the next entry."""
        following = self._following[entry.header_offset]
        descriptors = DESCRIPTOR_SIZES if entry.flag_bits & HAS_DESCRIPTOR else (0,)
        starts = (following - descriptor - entry.file_size for descriptor in descriptors)
        start = next((start for start in starts if start % ALIGNMENT == 0), 0)
        is_plausible = LOCAL_HEADER_SIZE < start - entry.header_offset < EDGE and entry.header_offset >= 0
        return start if is_plausible and following <= self._span.size else None

    def _locate_exactly(self, name: str) -> Range:
        entry = self._entry(name)
        offset = entry.header_offset
        header = self._window.read_at(offset, LOCAL_HEADER_SIZE + len(_spelling(entry))) if offset >= 0 else b""
        if (size := _header_size(_spelling(entry), header)) is None:
            raise self._damaged(f"the entry {name:.80} is not where its directory says")
        if (start := offset + size) + entry.file_size > min(self._following[offset], self._span.size):
            raise self._damaged(f"the entry {name:.80} runs past its end")
        return self._range(start, start + entry.file_size)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if not (entry := self._entries.get(name)) or entry.external_attr & FOLDER:
            raise self._damaged(f"it has no entry {name:.80}")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & ENCRYPTED:
            raise BadInputError(
                f"{self.where} was compressed or encrypted after it was saved. Save it again with torch.save."
            )
        if entry.compress_size != entry.file_size:
            raise self._damaged(f"the entry {name:.80} has two sizes")
        return entry

    def _range(self, start: int, stop: int) -> Range:
        return Range(self._span.file, self._span.start + start, self._span.start + stop)

    def read(self, name: str) -> bytes:
        place = self._locate_exactly(name)
        limits.PICKLE.require(place.size, self.where)
        content = self._window.read_at(place.start - self._span.start, place.size)
        if self._entries[name].CRC not in (0, zlib.crc32(content)):  # torch can be told to write zeros
            raise self._damaged(f"the entry {name} fails its CRC")
        return content

    def _damaged(self, cause: str) -> BadInputError:
        return BadInputError(f"{self.where} is cut off or damaged: {cause}. Download or copy it again.")


def _spelling(entry: zipfile.ZipInfo) -> bytes:
    return entry.orig_filename.encode("utf-8" if entry.flag_bits & UTF8_NAME else "cp437")


@lru_cache(NAMES_REMEMBERED)
def _header_test(name: bytes) -> Callable[[bytes], bool]:
    """Whether bytes are just the local header of this entry. The files of all ranks have the same names."""
    return lambda content: _header_size(name, content) == len(content)


def _header_size(name: bytes, header: bytes) -> int | None:
    """With its padding. None if these bytes do not begin with the local header of this entry."""
    if not (header.startswith(LOCAL_HEADER) and header.startswith(name, LOCAL_HEADER_SIZE)):
        return None
    name_size, padding = struct.unpack_from("<HH", header, 26)
    return LOCAL_HEADER_SIZE + name_size + padding if name_size == len(name) else None
