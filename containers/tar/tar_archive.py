"""Tar archives: where the members of an existing one lie, and the layout of a new one."""

import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ...errors import BadInputError
from ...storage import File, Range, Storage
from ...storage.files import is_inside
from .. import limits, signatures
from ..segments import Segment, compact, total_size
from . import tar_gzip

BLOCK = tarfile.BLOCKSIZE
LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
EXTENSIONS = (*LONG_NAMES, tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
SPARSE = "GNU.sparse."
PAX_RECORD = re.compile(rb"(\d{1,8}) ([^=]+)=")
NUMBER = re.compile(r"[0-9]{1,30}")


class _Reader:
    """Walks the headers. tarfile's own walk follows sizes, sparse maps and chains of extensions without any bound."""

    def __init__(self, storage: Storage, file: File, where: str, look_ahead: int) -> None:
        self._storage, self._file, self._where, self._look_ahead = storage, file, where, look_ahead
        self._position = self._buffer_start = 0
        self._buffer = b""

    def members(self) -> Iterator[tuple[tarfile.TarInfo, Range]]:
        stated: dict[str, str] = {}  # by extended headers, for the next member
        count, first = 0, 0
        while (block := self._take(BLOCK)) != bytes(BLOCK):
            member = self._parse(block)
            if member.type in EXTENSIONS:
                limits.TAR_EXTENSIONS.require(self._position + member.size - first, self._where)
                stated = self._extension(member) | stated
                continue
            member.name, member.linkname = stated.get("path", member.name), stated.get("linkpath", member.linkname)
            if member.type == tarfile.GNUTYPE_SPARSE or any(key.startswith(SPARSE) for key in stated):
                raise _not_a_file(member, self._where)
            if not NUMBER.fullmatch(size := stated.get("size", str(member.size))):
                raise _damaged(self._where, f"{member.name} has no size")
            place = Range(self._file, self._position, self._position + int(size) * member.isfile())
            if place.stop > self._file.size:
                raise _damaged(self._where, f"{member.name} runs past its end")
            limits.MEMBERS.require(count := count + 1, self._where)
            yield member, place
            stated, first = {}, place.stop + -place.size % BLOCK
            self._position = first
        if stated:
            raise _damaged(self._where, "its last member is missing")

    def _parse(self, block: bytes) -> tarfile.TarInfo:
        with suppress(tarfile.HeaderError):
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.size >= 0:
                return member
        raise _damaged(self._where, f"neither a member nor the end mark lies at byte {self._position - BLOCK}")

    def _extension(self, header: tarfile.TarInfo) -> dict[str, str]:
        content = self._take(header.size + -header.size % BLOCK)
        if header.type in LONG_NAMES:
            return {LONG_NAMES[header.type]: _text(content.partition(b"\0")[0])}
        stated, position = {}, 0
        while position < header.size:
            match = PAX_RECORD.match(content, position)
            stop = position + int(match[1]) if match else 0
            if not (match and match.end() < stop <= header.size and content[stop - 1 : stop] == b"\n"):
                raise _damaged(self._where, f"the extended header before byte {self._position} cannot be parsed")
            stated[_text(match[2])], position = _text(content[match.end() : stop - 1]), stop
        if content[header.size :].strip(b"\0"):
            raise _damaged(self._where, f"the extended header before byte {self._position} is longer than it says")
        if header.type != tarfile.XGLTYPE:
            return stated
        if any(key in ("path", "linkpath", "size") or key.startswith(SPARSE) for key in stated):
            raise _damaged(self._where, "it gives all members one name or size")
        return {}

    def _take(self, size: int) -> bytes:
        start, left = self._position, self._file.size - self._position
        if size > left:
            raise _damaged(self._where, f"neither a member nor the end mark lies at byte {start}")
        if start + size > self._buffer_start + len(self._buffer):
            self._buffer_start = start
            self._buffer = self._storage.read(self._file, start, min(max(size, self._look_ahead), left))
        self._position += size
        return self._buffer[start - self._buffer_start : self._position - self._buffer_start]


def members(storage: Storage, file: File) -> dict[str, Range]:
    """The files in a plain or gzipped archive, by their paths. Of a plain one, only the headers are read."""
    where, start = file.location, storage.read(file, 0, min(file.size, signatures.LONGEST))
    look_ahead = BLOCK
    if start.startswith(tar_gzip.SIGNATURE):
        file, look_ahead = tar_gzip.opened(storage, file), tar_gzip.STEP
    elif kind := signatures.recognise(start):
        raise BadInputError(f"{where} is not a tar archive. It is {kind}.")
    found: dict[str, Range] = {}
    for member, place in _Reader(storage, file, where, look_ahead).members():
        if member.isdir():
            continue
        path = _path(member.name, where)
        if member.islnk() and (linked := found.get(posixpath.normpath(member.linkname))):
            found[path] = linked
        elif member.isfile():
            found[path] = place
        else:
            raise _not_a_file(member, where)
    if both := found.keys() & _folders(found):
        raise BadInputError(f"{where} has both a file and a folder named {min(both)!r}. Pack it again.")
    return found


def _path(name: str, where: str) -> str:
    if not is_inside(path := posixpath.normpath(name)):
        raise BadInputError(f"{where} has a member {name!r:.200}, which would lie outside the archive.")
    if limits.SURROGATE.search(path):
        raise BadInputError(f"{where} has a member {name!r:.200}, whose name is not UTF-8. Pack it again.")
    limits.NESTING.require(path.count("/"), where)
    return path


def _folders(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _text(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def _not_a_file(member: tarfile.TarInfo, where: str) -> BadInputError:
    return BadInputError(
        f"{member.name!r:.200} in {where} is a link or a sparse or special file. Pack the file itself."
    )


def _damaged(where: str, cause: str) -> BadInputError:
    return BadInputError(f"{where} is cut off, damaged or no tar archive: {cause}. Download or copy it again.")


def layout(files: Mapping[str, list[Segment]]) -> list[Segment]:
    """An archive without owners or times, so that equal content gives equal files. Paths start with `./`."""
    segments: list[Segment] = []
    folders: set[str] = set()
    for path, content in files.items():
        parts = [".", *path.split("/")]
        for folder in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            segments += [] if folder in folders else [_header(folder, None)]
            folders.add(folder)
        size = total_size(content)
        segments += [_header(f"./{path}", size), *(content if size else ()), bytes(-size % BLOCK)]
    return compact([*segments, bytes(2 * BLOCK)])


def _header(name: str, size: int | None) -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.mode = (tarfile.DIRTYPE, 0o755) if size is None else (tarfile.REGTYPE, 0o644)
    member.size = size or 0
    return member.tobuf(tarfile.PAX_FORMAT)
