"""Temporary folders in the cache, for the levels that run models. Each is locked for as long as its job lives."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import DestinationBusyError
from ..storage.local.atomic import FileLock

PREFIX = "validate-"
NAME = re.compile(PREFIX + "[0-9a-f]{32}")
LOCK = "lock"


@contextmanager
def scratch_folder(cache_dir: Path, *, create: bool) -> Iterator[Path]:
    """The system's own folder may be small or held in memory. It serves only where the cache must not be created."""
    if not create and not cache_dir.exists():
        with tempfile.TemporaryDirectory(prefix=PREFIX) as temporary:
            yield Path(temporary)
        return
    remove_abandoned(cache_dir)
    try:
        folder, lock = _make(cache_dir)
    except (DestinationBusyError, FileNotFoundError):  # another process took it for abandoned before it was locked
        folder, lock = _make(cache_dir)
    try:
        yield folder
    finally:
        _remove(folder, lock)


def remove_abandoned(cache_dir: Path) -> None:
    """Remove the folders of jobs that were killed."""
    for folder in cache_dir.glob(f"{PREFIX}*"):
        with suppress(DestinationBusyError, OSError):
            if NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
                _remove(folder, FileLock(folder / LOCK, folder))


def _make(cache_dir: Path) -> tuple[Path, FileLock]:
    folder = cache_dir / f"{PREFIX}{uuid.uuid4().hex}"
    folder.mkdir(0o700, parents=True)
    return folder, FileLock(folder / LOCK, folder)


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with suppress(OSError):  # NFS keeps an open file's folder
        folder.rmdir()
