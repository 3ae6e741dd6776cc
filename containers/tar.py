"""Tar archives: where the members of an existing one lie, and the layout of a new one."""

import io
import posixpath
import tarfile
from collections.abc import Mapping
from typing import Any

from ..errors import BadInputError
from ..storage import File, Range, Storage
from ..storage.files import is_inside
from . import signatures, tar_gzip
from .segments import Segment, compact, total_size

BLOCK = tarfile.BLOCKSIZE


class _Stream(io.RawIOBase):
    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._file.size - self._position))
        if size:
            self._storage.read_into(self._file, self._position, memoryview(buffer)[:size])
        self._position += size
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position


def members(storage: Storage, file: File) -> dict[str, Range]:
    """The files in a plain or gzipped archive, by their paths. Of a plain one, only the headers are read."""
    where, start = file.location, storage.read(file, 0, min(file.size, signatures.LONGEST))
    if start.startswith(tar_gzip.SIGNATURE):
        file = tar_gzip.opened(storage, file)
    elif kind := signatures.recognise(start):
        raise BadInputError(f"{where} is not a tar archive. It is {kind}.")
    found: dict[str, Range] = {}
    try:
        with tarfile.open(fileobj=_Stream(storage, file), mode="r:") as archive:
            for member in archive:
                if not member.isdir():
                    found[_path(member.name, where)] = _place(member, file, found, where)
            end = archive.offset
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        raise _damaged(where, str(error)) from None
    if storage.read(file, end, max(0, min(BLOCK, file.size - end))) != bytes(BLOCK):  # tarfile stops without a word
        raise _damaged(where, f"neither a member nor the end mark lies at byte {end}")
    return found


def _path(name: str, where: str) -> str:
    if not is_inside(path := posixpath.normpath(name)):
        raise BadInputError(f"{where} has a member {name!r}, which would lie outside the archive.")
    return path


def _place(member: tarfile.TarInfo, file: File, earlier: Mapping[str, Range], where: str) -> Range:
    if member.islnk() and (linked := earlier.get(posixpath.normpath(member.linkname))):
        return linked
    if not member.isfile() or member.issparse():
        raise BadInputError(f"{member.name} in {where} is a link or a sparse or special file. Pack the file itself.")
    if member.offset_data + member.size > file.size:
        raise _damaged(where, f"{member.name} runs past its end")
    return Range(file, member.offset_data, member.offset_data + member.size)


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
