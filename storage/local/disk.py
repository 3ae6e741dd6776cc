"""Reading from local disk."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath

from ...errors import BadInputError, TransientError
from ..files import File, Listing, Range

PASSING_ERRORS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY}  # network file systems
BEING_WRITTEN = "being written"  # the identity of a file of our own, of which only finished parts are read
SNAPSHOTS, BLOBS = "snapshots", "blobs"


@contextmanager
def disk_errors(action: str, path: object) -> Iterator[None]:
    """Turn an `OSError` into a message, and tell faults that may pass from those that will not."""
    try:
        yield
    except OSError as error:
        message = f"Cannot {action} {path}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += " Free some disk space and run the same command again; finished work is kept."
        raise (TransientError if error.errno in PASSING_ERRORS else BadInputError)(message) from None


def pin(path: str, status: os.stat_result) -> File:
    # The change time shows a rewrite even when a tool such as rsync has put the modification time back.
    return File(path, status.st_size, f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")


def lies_within(path: str, folder: str) -> bool:
    """Whether all links on the path end in the folder or, for a snapshot in the Hub's cache, among its blobs.

    Hidden places do not count: `.git/config` and `.env` are the user's own, even in a stranger's repository.
    """
    real, home = PurePath(os.path.realpath(path)), PurePath(os.path.realpath(folder))
    places = [home, home / ".git/annex/objects"]
    for snapshots in (parent for parent in (home, *home.parents) if parent.name == SNAPSHOTS):
        places += [snapshots.parent / BLOBS, snapshots.parent.parent / BLOBS]  # the second is shared by repositories
    if real == home / os.path.relpath(path, folder):  # there is no link on the way
        return True
    inside = (real.relative_to(place) for place in places if real.is_relative_to(place))
    return any(not any(part.startswith(".") for part in rest.parts) for rest in inside)


def read_fully(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """Fill the buffer; false if the file ends first."""
    done = 0
    while done < len(buffer):
        count = os.preadv(descriptor, [buffer[done:]], offset + done)
        if not count:
            return False
        done += count
    return True


class LocalDisk:
    def list_folder(self, location: str) -> Listing:
        listing = Listing()
        if not os.path.isdir(location):
            return listing
        with disk_errors("list", location):
            names = sorted(os.listdir(location))
        for name in names:
            path = os.path.join(location, name)
            try:
                status = os.stat(path)
            except OSError:
                listing.unreadable.add(name)
                continue
            if stat.S_ISDIR(status.st_mode):
                (listing.unreadable if _leads_back(path) else listing.folders).add(name)
            elif stat.S_ISREG(status.st_mode):
                listing.files[name] = pin(path, status)
            else:
                listing.unreadable.add(name)
        return listing

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        with disk_errors("read", file.location), open(file.location, "rb", buffering=0) as stream:
            complete = read_fully(stream.fileno(), offset, buffer)
            if not complete or file.identity not in (
                BEING_WRITTEN,
                pin(file.location, os.fstat(stream.fileno())).identity,
            ):
                raise _changed(file)

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        return 0

    def fetch(self, ranges: Sequence[Range]) -> None:
        """Local files need no fetching."""

    def bytes_to_confirm(self, file: File) -> int:
        return 0

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        with disk_errors("read", file.location):
            if pin(file.location, os.stat(file.location)) != file:
                raise _changed(file)
        return True

    def distrust(self) -> None:
        """Nothing was downloaded."""


def _leads_back(path: str) -> bool:
    """Whether this is a link to a folder that the path to it has passed through."""
    if not os.path.islink(path):
        return False
    target = os.path.realpath(path)
    return any(os.path.realpath(passed) == target for passed in PurePath(path).parents)


def _changed(file: File) -> BadInputError:
    return BadInputError(f"{file.location} changed during the job. Run it again once nothing writes to that file.")
