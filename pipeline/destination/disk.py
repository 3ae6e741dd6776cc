"""A local destination. The output is put together in a hidden sibling, which is renamed into place."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

import xxhash

from ...errors import BadInputError
from ...formats.files.side_files import RECORD
from ...storage import File, Range
from ...storage.local import atomic, renames
from ...storage.local.disk import disk_errors, pin
from ..job import Job
from ..manifest import parts_match_on_disk
from ..record import Record, RecordedFile
from ..staging import DiskStaging, Staging
from ..staging.base import SUFFIX
from ..staging.disk import OUTGOING, remove
from . import one_file
from .base import Content, Destination
from .switch import in_turns

LONGEST_NAME = 240
COPY_BLOCK = 4 << 20
MOST_LINKED = 20_000
ITSELF = "."  # in the content of a destination that is a file where a folder will be


def resolve(location: str, cache_dir: Path) -> Path:
    """`location` is a real path."""
    with disk_errors("use the destination", location):
        path = Path(location)
        # The whole folder is replaced by a rename.
        for what, kept in (("the working directory", Path.cwd()), ("the download cache", cache_dir)):
            if kept.is_relative_to(path):
                raise BadInputError(f"The destination {path} holds {what}. Choose a folder of its own.")
        if os.path.lexists(path) and not (path.is_dir() or path.is_file()):
            raise BadInputError(f"The destination {path} is a device, a pipe or a loop of links. Give a folder.")
        if os.path.ismount(path):
            raise BadInputError(
                f"The destination {path} is a mount point, which cannot be renamed. Choose a folder in it."
            )
        parent = existing_parent(path.parent)
        if not parent.is_dir():
            raise BadInputError(f"Cannot make the destination {path}: {parent} is not a folder.")
    return path


def existing_parent(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


class Sibling(DiskStaging):
    """`.NAME.ckptflow`. Where folders cannot be swapped, `replaced/` holds the old content between two renames."""

    def __init__(self, destination: Path) -> None:
        name = os.fsencode(destination.name)
        short = destination.name if len(name) <= LONGEST_NAME else xxhash.xxh3_128_hexdigest(name)
        super().__init__(destination.with_name(f".{short}{SUFFIX}"), destination)
        self.aside = self.root / "replaced"
        self._destination = destination

    def _recover(self) -> None:
        atomic.restore_folder(self._destination, self.aside)


class DiskDestination(Destination):
    home: Sibling

    def __init__(self, job: Job, path: Path, file_name: str | None) -> None:
        super().__init__(job, str(path), Sibling(path), file_name)
        self.path = path
        self._root = path.parent if file_name else path

    def _read(self) -> tuple[Record | None, Content]:
        with disk_errors("read the destination", self.path):
            record = Record.load(self._root / self.record_name)
            self._read_journal(os.path.lexists(self._root / self.record_name))
            if not self.file_name:
                return record, {ITSELF: None} if self.path.is_file() else _files_under(self.path, self.path)
            if self.path.is_dir():
                raise BadInputError(f"The destination {self} is a folder. Remove it, or name another file.")
            content: Content = {}
            for name in one_file.own_names(self.file_name, [*self._planned, *self._listed(record)]):
                path = self._root / name
                content |= {name: pin(str(path), path.stat())} if path.is_file() else _files_under(path, self._root)
            return record, content

    def recorded_at(self) -> float:
        with disk_errors("read", self._root / self.record_name):
            return (self._root / self.record_name).stat().st_mtime

    def _version(self, file: File) -> str:
        """Without the change time, which a new link moves."""
        return file.identity.rpartition(":")[0]

    def _checkpoint_files(self, content: Content) -> set[str]:
        return {ITSELF} if ITSELF in content else super()._checkpoint_files(content)

    def note_changes(self, written: Collection[str]) -> None:
        super().note_changes(written)
        self.removed = {self.path.name if name == ITSELF else name for name in self.removed}

    def lock(self, staging: Staging) -> None:
        super().lock(staging)
        if staging is not self.home and not self.is_published and staging.laid_out_plan():
            with disk_errors("write to", self.home.root):
                remove(self.home.files)  # links that a killed job made would disqualify the staged files

    def _held(self) -> str:
        return "a file" if ITSELF in self.content else super()._held()

    def is_intact(self, name: str, recorded: RecordedFile, advance: Callable[[int], None]) -> bool:
        if not (file := self.content[name]) or not recorded.has_size_of(file):
            return False
        return parts_match_on_disk(self._root / name, recorded.parts, advance)

    def range_of(self, name: str) -> Range:
        with disk_errors("read", self._root / name):  # a new link to the file has changed its identity
            return pin(str(self._root / name), os.stat(self._root / name)).whole

    def room_needed(self, staging: Staging, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        with disk_errors("use", staging.location):
            if isinstance(staging, DiskStaging) and _device(staging.root) == _device(self.home.root):
                return []
        return [(self.home.root, sum(sizes.values()))]

    def prepare(self, staging: Staging, sizes: Mapping[str, int]) -> None:
        with disk_errors("write to", self.home.root):
            remove(self.home.aside)
            if staging is self.home:
                self._gather({name: [self.range_of(name)] for name in self._planned if name not in sizes})

    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        with disk_errors("publish to", self.path):
            if not self.is_published:  # a second swap would bring the old content back
                kept = record.files.keys() - staged.keys()
                if staging is not self.home:
                    self._job.progress.begin("upload", sum(file.size for file in record.files.values()))
                    self.home.keep_only(set())
                    self._gather({name: [self.range_of(name)] for name in kept})
                    self._gather(staged)
                self._catch_up(kept)
                self.note_changes(staged)
                atomic.write_atomically(self.home.files / self.record_name, record.render(), self.home.root / RECORD)
                if self.file_name or not self._swap():
                    self._switch(record, staged.keys())
                self.is_published, self.home.keeps_journal = True, False
            atomic.sync_folder(self.path.parent)

    def _swap(self) -> bool:
        """Replace the whole folder in one step. False if other things in it rule that out."""
        for folder, _, _ in os.walk(self.home.files):
            atomic.sync_folder(Path(folder))
        going = {self.record_name, *self._planned, *self.doomed()}
        if not renames.others_in(self.path, going):
            atomic.replace_folder(self.home.files, self.path, self.home.aside)
            return True
        return len(self.content) <= MOST_LINKED and renames.swap_around_others(self.home.files, self.path, going)

    def _switch(self, record: Record, staged: Collection[str]) -> None:
        """The file that is the destination is never absent: it is replaced in one step, between the companions."""
        root, aside = self._root, self.home.root / OUTGOING / uuid.uuid4().hex
        incoming = self._incoming(record, staged)
        outgoing = self._begin_switch(record, staged, incoming)
        hinge = outgoing & incoming & {self.file_name}
        going = [*({self.record_name} & self.content.keys()), *reversed([*chain(*in_turns(outgoing - hinge))]), *hinge]
        coming = [*hinge, *chain(*in_turns(incoming - hinge)), self.record_name]
        for name in outgoing & incoming:
            with suppress(OSError):  # as private as the file that it replaces
                shutil.copymode(root / name, self.home.files / name)
        moves = [renames.Move(root / name, aside / name, leaves_link=name in hinge) for name in going]
        try:
            renames.move_all([*moves, *(renames.Move(self.home.files / name, root / name) for name in coming)])
        except BaseException:
            self.home.keeps_journal = bool(self._journal) or not all(os.path.lexists(root / name) for name in going)
            raise
        finally:
            renames.remove_empty_folders(root, outgoing | incoming)

    def write_record(self, record: Record) -> None:
        with disk_errors("write", self._root / self.record_name):
            atomic.write_atomically(self._root / self.record_name, record.render(), self.home.root / RECORD)

    def _gather(self, files: Mapping[str, list[Range]]) -> None:
        """Put these files in the sibling: as links where that is possible, and else as copies."""
        self._take_permissions()
        for name, ranges in files.items():
            path = self.home.files / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if len(ranges) == 1 and _link(ranges[0].file, path):
                self._job.advance("upload", ranges[0].size)
            else:
                self._copy(ranges, path)

    def _copy(self, ranges: list[Range], path: Path) -> None:
        storage, buffer = self._job.storage.outputs, memoryview(bytearray(COPY_BLOCK))
        storage.fetch(ranges)
        with path.open("wb") as stream:
            for file, start, stop in ranges:
                for offset in range(start, stop, COPY_BLOCK):
                    storage.read_into(file, offset, block := buffer[: stop - offset])
                    self._job.advance("upload", stream.write(block))
            stream.flush()
            os.fsync(stream.fileno())

    def _take_permissions(self) -> None:
        """The folder that replaces the destination must be as private as it was."""
        if self.path.is_dir():
            status = self.path.stat()
            with suppress(OSError):  # only for a member of the group
                os.chown(self.home.files, -1, status.st_gid)
            with suppress(OSError):  # some file systems have no modes
                self.home.files.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)


def _device(path: Path) -> int:
    return existing_parent(path).stat().st_dev


def _link(file: File, target: Path) -> bool:
    if not os.path.isabs(file.location):
        return False
    try:
        os.link(os.path.realpath(file.location), target)
    except OSError:
        return False
    return True


def _files_under(path: Path, root: Path) -> Content:
    """Git's folder, and one that cannot be read, count as one entry."""
    found: Content = {}

    def pass_over(error: OSError) -> None:
        if error.errno != errno.EACCES or error.filename == str(path):
            raise error
        found[os.path.relpath(error.filename, root)] = None

    for folder, subfolders, names in os.walk(path, onerror=pass_over) if path.is_dir() else ():
        closed = [name for name in subfolders if name == ".git" or os.path.islink(os.path.join(folder, name))]
        subfolders[:] = set(subfolders) - set(closed)
        for file in (os.path.join(folder, name) for name in names + closed):
            with suppress(FileNotFoundError):
                found[os.path.relpath(file, root)] = pin(file, os.stat(file)) if os.path.isfile(file) else None
    return found
