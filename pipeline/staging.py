"""The hidden sibling of a destination, in which units are written until the whole can be renamed into place.

.NAME.ckptflow/lock        held by the one job that may write
               files/      the output
               manifest/   an entry per finished unit, named by its fingerprint
"""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash
from pydantic import ValidationError

from ..formats.side_files import RECORD
from ..storage import atomic
from ..storage.local import disk_errors
from ..storage.writer import reserve
from .manifest import Entry, parts_match
from .plan import PlannedFile, Unit
from .record import Record

LONGEST_NAME = 240


class Staging:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        name = os.fsencode(destination.name)
        short = destination.name if len(name) <= LONGEST_NAME else xxhash.xxh3_128_hexdigest(name)
        self.root = destination.with_name(f".{short}.ckptflow")
        self.is_published = False
        self.files = self.root / "files"
        self._manifest = self.root / "manifest"
        self._aside = self.root / "replaced"
        self._lock: atomic.FileLock | None = None

    def lock(self) -> None:
        if not self._lock:
            with disk_errors("write to", self.root):
                self._lock = atomic.FileLock(self.root / "lock", self.destination)
                atomic.restore_folder(self.destination, self._aside)

    def close(self, *, keep_finished_units: bool) -> None:
        if not self._lock:
            return
        with suppress(OSError):
            atomic.restore_folder(self.destination, self._aside)
            if self.is_published or not (keep_finished_units and any(self._manifest.glob("*.json"))):
                for path in (self._manifest, self.files, self._aside, self.root / RECORD):
                    _remove(path)
        self._lock.release()
        self._lock = None
        with suppress(OSError):
            self.root.rmdir()

    def claimed_entry(self, unit: Unit) -> Entry | None:
        """A unit whose entry is absent or unreadable is simply not finished."""
        try:
            entry = Entry.model_validate_json(self._entry_path(unit.fingerprint).read_bytes())
        except (OSError, ValidationError):
            return None
        sizes = {name: sum(part.size for part in written.parts) for name, written in entry.files.items()}
        return entry if (entry.fingerprint, sizes) == (unit.fingerprint, unit.sizes) else None

    def is_intact(self, entry: Entry, advance: Callable[[int], None]) -> bool:
        return all(
            self._is_own_file(name) and parts_match(self.files / name, written.parts, advance)
            for name, written in entry.files.items()
        )

    def allocated(self, name: str) -> int:
        """The disk space that a staged file has already."""
        return (self.files / name).stat().st_blocks * 512 if self._is_own_file(name) else 0

    def lay_out(self, files: Mapping[str, PlannedFile], reused: Collection[str], finished: Collection[Entry]) -> None:
        """Leave exactly the planned files, each of its final size. `reused` ones come from the destination."""
        with disk_errors("write to", self.root):
            _remove(self._aside)
            entries = {self._entry_path(entry.fingerprint) for entry in finished}
            self._manifest.mkdir(exist_ok=True)
            for path in set(self._manifest.iterdir()) - entries:
                _remove(path)
            self._remove_stale({name for name in files if name not in reused and self._is_own_file(name)})

            self.files.mkdir(exist_ok=True)
            self._take_permissions()

            for name, file in files.items():
                path = self.files / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if name in reused:
                    _link_or_copy(self.destination / name, path)
                else:
                    reserve(path, file.size)

    def add_entry(self, entry: Entry) -> None:
        path = self._entry_path(entry.fingerprint)
        with disk_errors("write", path):
            atomic.write_atomically(path, entry.model_dump_json().encode(), path.with_suffix(".partial"))

    def write_record(self, record: Record, folder: Path) -> None:
        with disk_errors("write", folder / RECORD):
            atomic.write_atomically(folder / RECORD, record.render(), self.root / RECORD)

    def publish(self, record: Record) -> None:
        """Safe to call again after a fault: a second swap would bring the old content back."""
        with disk_errors("publish to", self.destination):
            if not self.is_published:
                self.write_record(record, self.files)
                for folder, _, _ in os.walk(self.files):
                    atomic.sync_folder(Path(folder))
                atomic.replace_folder(self.files, self.destination, self._aside)
                self.is_published = True
            atomic.sync_folder(self.destination.parent)

    def _take_permissions(self) -> None:
        """The folder that replaces the destination must be as private as it was."""
        if self.destination.is_dir():
            status = self.destination.stat()
            with suppress(OSError):  # only for a member of the group
                os.chown(self.files, -1, status.st_gid)
            with suppress(OSError):  # some file systems have no modes
                self.files.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)

    def _entry_path(self, fingerprint: str) -> Path:
        return self._manifest / f"{fingerprint}.json"

    def _is_own_file(self, name: str) -> bool:
        """Writing to a link would change the file that it shares its bytes with."""
        path = self.files / name
        return path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1

    def _remove_stale(self, kept: set[str]) -> None:
        folders = {parent for name in kept for parent in (self.files / name).parents}
        for path in sorted([self.files, *self.files.rglob("*")], reverse=True):
            if path.is_symlink() or (path not in folders and path.relative_to(self.files).as_posix() not in kept):
                _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
        with target.open("rb") as stream:
            os.fsync(stream.fileno())
