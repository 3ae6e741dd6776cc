"""Replacing some of a folder's files, while all else in it stays."""

import errno
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from . import atomic


class Move(NamedTuple):
    """With `leaves_link`, the file keeps its old name too, until a later move takes that."""

    source: Path
    target: Path
    leaves_link: bool = False


def others_in(folder: Path, going: Collection[str]) -> list[str]:
    """The topmost entries that hold none of the files `going`."""
    shared = {str(parent) for name in going for parent in PurePosixPath(name).parents}

    def visit(prefix: str) -> Iterator[str]:
        for name in (prefix + name for name in os.listdir(folder / prefix)):
            if name in shared and _is_folder(folder / name):
                yield from visit(f"{name}/")
            elif name not in going:
                yield name

    return [*visit("")] if folder.is_dir() else []


def swap_around_others(new: Path, folder: Path, going: Collection[str]) -> bool:
    """Put `new` at `folder` in one step. What was there, without the others, is left at `new`.

    Hard links stand in for the others during that step, so a kill loses none. False, with `folder` untouched, where
    the system cannot link or swap.
    """
    try:
        for name in others_in(folder, going):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            _link_tree(folder / name, new / name, new.stat().st_dev)
    except OSError:
        return False
    if not atomic.exchange(new, folder):
        return False
    for name in others_in(new, going):  # the originals, with their owners and with what was written meanwhile
        if not atomic.exchange(new / name, folder / name):
            with suppress(OSError):  # its stand-in stays
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).rename(folder / name)
    return True


def _link_tree(source: Path, target: Path, device: int) -> None:
    if not _is_folder(source):
        os.link(source, target, follow_symlinks=False)
        return
    status = source.stat()
    if status.st_dev != device or not os.access(source, os.W_OK):
        raise OSError(errno.EXDEV, "cannot be moved")
    target.mkdir(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    for name in os.listdir(source):
        _link_tree(source / name, target / name, device)
    atomic.sync_folder(target)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def move_all(moves: Sequence[Move]) -> None:
    """In order. After a fault or an interrupt, those that were made are undone."""
    begun: list[Move] = []
    try:
        for move in moves:
            begun.append(move)
            _move(move)
    except BaseException:
        for source, target, _ in reversed(begun):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise


def _move(move: Move) -> None:
    move.target.parent.mkdir(parents=True, exist_ok=True)
    if move.leaves_link:
        with suppress(OSError):  # not every file system has hard links
            os.link(move.source, move.target, follow_symlinks=False)
            return
    move.source.replace(move.target)
    atomic.sync_folder(move.target.parent)


def remove_empty_folders(root: Path, names: Collection[str]) -> None:
    """Those that held these files."""
    for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (root / folder).rmdir()
