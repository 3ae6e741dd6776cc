"""Staging in a folder, where units are written into files of their final size.

lock        held by the one job that may write
plan        the fingerprint of the plan that the files belong to
files/      the output
manifest/   an entry per finished unit, named by its fingerprint
receipts/   a receipt per passed unit of the bytes check, and per layer that the logits check has run
outgoing/   the destination's old files, while they are replaced one by one
"""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from ...storage import File, Range
from ...storage.local import atomic
from ...storage.local.disk import BEING_WRITTEN, disk_errors, pin
from ...storage.local.writer import CopyRace, FileWriter, release, reserve
from ..manifest import Entry, StagedObject, WrittenRanges, parts_match_on_disk
from ..plan.units import Plan, Unit
from .base import JOURNAL, RECEIPTS, Sink, Staging, parse_entry

LOCK = "lock"
OUTGOING = "outgoing"


class DiskStaging(Staging):
    def __init__(self, root: Path, guarded: object) -> None:
        self.root, self.location = root, str(root)
        self.files = root / "files"
        self._guarded = guarded
        self._manifest = root / "manifest"
        self._lock: atomic.FileLock | None = None
        self._race = CopyRace()

    def exists(self) -> bool:
        with disk_errors("use", self.root):
            return self.root.exists()

    def lock(self) -> None:
        if not self._lock:
            with disk_errors("write to", self.root):
                self._lock = atomic.FileLock(self.root / LOCK, self._guarded)
                self._recover()

    def confirm_lock(self) -> None:
        """The system frees this lock only when its holder ends."""

    def close(self, *, keep_finished_units: bool) -> None:
        if not self._lock:
            return
        with suppress(OSError):
            self._recover()
            of_switch = (JOURNAL, OUTGOING)
            for name in () if self.keeps_journal else of_switch:
                remove(self.root / name)
            if not (keep_finished_units and any(self._manifest.glob("*.json"))):
                for path in (self._manifest, *self.root.iterdir()):
                    if path.name not in (LOCK, *of_switch):
                        remove(path)
        self._lock.release()
        self._lock = None
        with suppress(OSError):
            self.root.rmdir()

    def _recover(self) -> None:
        """Undo what a death in the middle of publishing left."""

    def read_journal(self) -> bytes | None:
        return _read(self.root / JOURNAL)

    def write_journal(self, content: bytes) -> None:
        atomic.write_atomically(self.root / JOURNAL, content, self.root / f"{JOURNAL}.partial")

    def claimed_entries(self, units: Iterable[Unit]) -> dict[int, Entry]:
        found = {unit.number: parse_entry(_read(self._entry_path(unit.fingerprint)), unit) for unit in units}
        return {number: entry for number, entry in found.items() if entry}

    def rewritten(self, units: Sequence[Unit], finished: Mapping[int, Entry]) -> list[int]:
        claimed = self.claimed_entries(units)
        return [number for number, entry in finished.items() if claimed.get(number) != entry]

    def is_intact(self, entry: Entry, advance: Callable[[int], None]) -> bool:
        return all(
            self._is_own_file(name) and parts_match_on_disk(self.files / name, written.parts, advance)
            for name, written in entry.files.items()
        )

    def room_needed(self, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        allocated = {name: (self.files / name).stat().st_blocks * 512 for name in sizes if self._is_own_file(name)}
        return [(self.root, sum(max(0, size - allocated.get(name, 0)) for name, size in sizes.items()))]

    def lay_out(self, plan: Plan, units: Sequence[Unit], finished: Collection[Entry]) -> None:
        names = {name for unit in units for name in unit.sizes}
        with disk_errors("write to", self.root):
            # A worker of another plan may still be alive. It can open no file after this, and those that it has
            # open are removed below, unless they are the same in both plans.
            kept = names if self.laid_out_plan() == plan.fingerprint else {n for entry in finished for n in entry.files}
            atomic.write_atomically(self.root / "plan", plan.fingerprint.encode(), self.root / "plan.partial")
            if not finished:
                remove(self.root / RECEIPTS)
            (self.root / RECEIPTS).mkdir(exist_ok=True)
            entries = {self._entry_path(entry.fingerprint) for entry in finished}
            self._manifest.mkdir(exist_ok=True)
            for path in set(self._manifest.iterdir()) - entries:
                remove(path)
            self.keep_only(set(filter(self._is_own_file, kept)))
            for name in names:
                (self.files / name).parent.mkdir(parents=True, exist_ok=True)
                reserve(self.files / name, plan.files[name].size)

    def keep_only(self, kept: set[str]) -> None:
        folders = {parent for name in kept for parent in (self.files / name).parents}
        for path in sorted([self.files, *self.files.rglob("*")], reverse=True):
            if path.is_symlink() or (path not in folders and path.relative_to(self.files).as_posix() not in kept):
                remove(path)
        self.files.mkdir(exist_ok=True)

    def laid_out_plan(self) -> str | None:
        return (_read(self.root / "plan") or b"").decode(errors="replace") or None

    @contextmanager
    def sinks(
        self, plan: Plan, unit: Unit, memory: int, *, is_read_back: bool = False
    ) -> Iterator[Callable[[str], Sink]]:
        self.require_plan(plan)
        with disk_errors("write to", self.root):
            self._entry_path(unit.fingerprint).unlink(missing_ok=True)
        with ExitStack() as stack:
            yield lambda name: _DiskSink(partial(self._open, plan, name, stack, is_read_back))

    def _open(self, plan: Plan, name: str, stack: ExitStack, is_read_back: bool) -> FileWriter:
        writer = FileWriter(self.files / name, self._race, keeps_pages=is_read_back)
        stack.callback(writer.close)
        self.require_plan(plan)
        return writer

    def add_entry(self, entry: Entry) -> None:
        _write(self._entry_path(entry.fingerprint), entry.model_dump_json().encode())

    def read_receipts(self, names: Collection[str]) -> Iterable[bytes | None]:
        return (_read(self.root / RECEIPTS / name) for name in names)

    def write_receipt(self, name: str, content: bytes) -> None:
        _write(self.root / RECEIPTS / name, content)

    def parts(self, name: str, size: int, written: WrittenRanges) -> list[Range]:
        file = File(str(self.files / name), size, BEING_WRITTEN)
        return [Range(file, part.offset, part.offset + part.size) for part in written.parts]

    def release(self, spans: Iterable[Range]) -> None:
        for span in spans:
            release(span)

    def ranges(self, sizes: Mapping[str, int], finished: Collection[Entry]) -> dict[str, list[Range]]:
        with disk_errors("read", self.files):
            return {name: [pin(str(self.files / name), os.stat(self.files / name)).whole] for name in sizes}

    def _entry_path(self, fingerprint: str) -> Path:
        return self._manifest / f"{fingerprint}.json"

    def _is_own_file(self, name: str) -> bool:
        """Writing to a link would change the file that it shares its bytes with."""
        path = self.files / name
        return path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1


class _DiskSink:
    """Opens its file at the first write and closes it once synced, so that few files are open at once."""

    def __init__(self, open_file: Callable[[], FileWriter]) -> None:
        self._open = open_file
        self._writer: FileWriter | None = None

    def write(self, offset: int, data: memoryview, origin: Range | None) -> None:
        self._writer = self._writer or self._open()
        self._writer.write(offset, data, origin)

    def end(self) -> None:
        """The disk catches up while other files are written."""

    def sync(self) -> list[StagedObject]:
        if self._writer:
            self._writer.sync()
            self._writer.close()
        return []


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write(path: Path, content: bytes) -> None:
    with disk_errors("write", path):
        atomic.write_atomically(path, content, path.with_suffix(f".{uuid.uuid4().hex}"))


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
