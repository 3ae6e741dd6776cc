"""Changes to local disk that happen wholly or not at all, and a lock that dies with its holder."""

import ctypes
import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from ...errors import DestinationBusyError

AT_FDCWD = -100
RENAME_EXCHANGE = 2


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems cannot sync a folder
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, scratch: Path) -> None:
    """`scratch` is a free name on the same file system."""
    with scratch.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    scratch.replace(path)
    sync_folder(path.parent)


def replace_folder(new: Path, destination: Path, aside: Path) -> None:
    """Put `new` at `destination`. What was there is left at `new`, for the caller to delete."""
    if not destination.exists():
        new.rename(destination)
    elif not exchange(new, destination):
        destination.rename(aside)
        try:
            new.rename(destination)
        finally:
            restore_folder(destination, aside)
        with suppress(OSError):  # what is being deleted must never be taken for something to restore
            aside.rename(new)


def restore_folder(destination: Path, aside: Path) -> None:
    """Undo a `replace_folder` that died between its two renames."""
    if aside.exists() and not destination.exists():
        aside.rename(destination)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0)


class FileLock:
    """An exclusive lock, taken on construction, whose file names its holder."""

    def __init__(self, path: Path, guarded: object) -> None:
        self._path = path
        while not self._acquire(guarded):
            pass
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def _acquire(self, guarded: object) -> bool:
        """False if the last holder removed the file meanwhile, so that locking it would exclude nobody."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                return True
        except BlockingIOError:
            holder = os.read(self._descriptor, 200).decode(errors="replace") or "just starting"
            os.close(self._descriptor)
            raise DestinationBusyError(f"Another job ({holder}) is writing {guarded}. Wait for it to end.") from None
        except FileNotFoundError:
            pass
        os.close(self._descriptor)
        return False

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
