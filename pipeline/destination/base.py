"""What a destination holds, and whether a job may replace that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

from ...errors import BadInputError, some
from ...storage import File, Range
from ..job import Job
from ..manifest import parts_match
from ..plan.planning import Blueprint
from ..plan.units import Plan
from ..record import Record, RecordedFile, record_name
from ..staging import Staging
from . import one_file
from .ownership import checkpoint_files
from .switch import Journal, is_entry

Content = dict[str, File | None]  # by path; None for what is no plain file

MOST_NAMED = 12
LARGEST_COMPARED = 64 << 20


class Destination(ABC):
    """`record` and `content` are as of the last `look`. `home` is the staging whose lock guards the destination.

    With a `file_name`, the destination is that file, and paths are relative to the folder around it.
    It `is_own` if its record is of this job, although perhaps of another release's plan.
    """

    def __init__(self, job: Job, location: str, home: Staging, file_name: str | None = None) -> None:
        self.file_name, self.record_name = file_name, record_name(file_name)
        self.location, self.home = location, home
        self.record: Record | None = None
        self.content: Content = {}
        self.is_own = False
        self.is_published = False
        self.is_publishing = False
        self.removed: set[str] = set()
        self.replaced: set[str] = set()
        self.notes: list[str] = []
        self._job = job
        self._planned: Collection[str] = ()
        self._journal: Journal | None = None

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def _read(self) -> tuple[Record | None, Content]: ...

    @abstractmethod
    def recorded_at(self) -> float | None:
        """When the record was written, in seconds since 1970 and rounded down, if that can be told."""

    @abstractmethod
    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        """Change from the old checkpoint to the whole new one. The record's files that are not staged stay.

        Safe to call again after a fault.
        """

    @abstractmethod
    def write_record(self, record: Record) -> None:
        """Replace the record of an output that is whole."""

    def adapt(self, blueprint: Blueprint) -> Blueprint:
        """The output as this kind of place wants it."""
        if self.file_name:
            blueprint = one_file.renamed(blueprint, self.file_name, self._job.unit_size)
        self._planned = blueprint.plan.files.keys()
        return blueprint

    def require_access(self) -> None:  # noqa: B027
        """Refuse, without changing anything, what taking the lock would not."""

    def require_fitting(self, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """Refuse a file that is too large for this kind of place."""

    def prepare(self, staging: Staging, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """The last step before the first weight moves. `sizes` are those of the files to be written."""

    def room_needed(self, staging: Staging, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        return []

    def lock(self, staging: Staging) -> None:
        self.home.lock()
        staging.lock()

    def look(self) -> None:
        self.record, self.content = self._read()

    def _read_journal(self, has_record: bool) -> None:
        """The old record goes first and the new one comes last, so with a record no switch is under way."""
        self._journal = None if has_record else Journal.parse(self.home.read_journal())
        self.home.keeps_journal = self._journal is not None

    def _listed(self, record: Record | None) -> set[str]:
        """The files that ckptflow is known to have written here, or to have begun to replace."""
        journal = self._journal
        return {*(record.files if record else ()), *((*journal.kept, *journal.replaced) if journal else ())}

    def require_unchanged(self) -> None:
        """Beside a checkpoint, the user's other files may come and go."""
        record, content = self._read()
        watched = {*self._planned, *self.doomed(), *self._checkpoint_files(content)} if self.content else content
        if record != self.record or self._differing(watched, self.content, content):
            raise BadInputError(f"Something else wrote to {self} during the job. Run the job again.")

    def _catch_up(self, kept: Collection[str]) -> None:
        """Look again, since writing takes long."""
        if not (self._job.recipe.overwrite or self.is_publishing):
            self.require_unchanged()
            return
        before = self.content
        self.look()
        if changed := self._differing(kept, before, self.content):
            raise BadInputError(f"Something else wrote to {some(changed)} at {self} during the job. Run the job again.")
        self.require_free_paths()

    def _differing(self, names: Collection[str], before: Content, now: Content) -> list[str]:
        def version(content: Content, name: str) -> object:
            return self._version(file) if (file := content.get(name)) else name in content

        return sorted(name for name in names if version(before, name) != version(now, name))

    def _version(self, file: File) -> str:
        return file.identity

    def _stamp(self, file: File) -> str | None:
        """The server's name for a version of a file, where a file cannot change without it."""
        return None

    def holds(self, plan: Plan) -> bool:
        """Whether it was made by the same plan, whatever has happened to its files since."""
        return self.record is not None and self.record.fingerprint == plan.fingerprint

    def _begun(self, plan: Plan) -> Journal | None:
        return self._journal if self._journal and self._journal.fingerprint == plan.fingerprint else None

    def require_replaceable(self, plan: Plan, altered: Collection[str] = ()) -> None:
        """Without --overwrite, a job may only fill an empty place, or complete and update its own output."""
        if self._begun(plan):
            added = self.doomed() - self._listed(None)
        elif self.is_own:
            added = (self.doomed() | (self.content.keys() & plan.files.keys())) - self._listed(self.record)
        elif self.content:
            raise BadInputError(f"The destination {self} already holds {self._held()}. Pass --overwrite to replace it.")
        else:
            return
        found = {"has changed": altered, "has added": added}
        if causes := [f"{verb} {some(sorted(names), MOST_NAMED)}" for verb, names in found.items() if names]:
            raise BadInputError(
                f"Since {self} was published, something {' and '.join(causes)}, which this job would replace or "
                "delete. Move away what you want to keep, or pass --overwrite."
            )

    def require_free_paths(self) -> None:
        """Refuse where something that must stay is a file in place of the output's folder, or the reverse."""
        folders = {str(parent) for name in self._planned for parent in PurePosixPath(name).parents}
        staying = self.content.keys() - self.doomed()
        files = {str(parent) for name in staying for parent in PurePosixPath(name).parents}
        if taken := (staying & folders) | (files & {self.record_name, *self._planned}):
            raise BadInputError(
                f"At {self}, {some(sorted(taken))} is no part of a checkpoint, and the output needs that name. "
                "Move it away."
            )

    def _held(self) -> str:
        if self._journal:
            return "what another job left while it was publishing"
        if self.record:
            return f"the output of another recipe, or of another version of the source ({self.record.source.location})"
        return some(sorted(self.content))

    def doomed(self) -> set[str]:
        """The files that publishing deletes: those of the old checkpoint that the new one does not have."""
        return self._checkpoint_files(self.content) - {self.record_name, *self._planned}

    def _checkpoint_files(self, content: Content) -> set[str]:
        listed = self._listed(self.record)
        return checkpoint_files(content, self._planned, has_record=bool(listed)) | (listed & content.keys())

    def note_changes(self, written: Collection[str]) -> None:
        self.removed |= self.doomed()
        if not self.is_publishing:  # or the new files would count
            self.replaced = self.content.keys() & set(written)

    def recorded(self, plan: Plan) -> dict[str, RecordedFile]:
        """What was published here, as far as it is still there."""
        files = journal.kept if (journal := self._begun(plan)) else self.record.files if self.record else {}
        return {name: file for name, file in files.items() if name in self.content}

    def candidates(self, plan: Plan) -> dict[str, RecordedFile]:
        """Files that the record says are what the plan would write."""
        return {
            name: file
            for name, file in self.recorded(plan).items()
            if name in plan.files and file.fingerprint == plan.files[name].fingerprint
        }

    def is_intact(self, name: str, recorded: RecordedFile, advance: Callable[[int], None]) -> bool:
        if not (file := self.content[name]) or not recorded.has_size_of(file):
            return False
        if recorded.stamp and recorded.stamp == self._stamp(file):
            advance(file.size)
            return True
        return parts_match(self._job.storage.outputs, file, recorded.parts, advance)

    def range_of(self, name: str) -> Range:
        """A file that is intact."""
        file = self.content[name]
        assert file
        return file.whole

    def _incoming(self, record: Record, staged: Collection[str]) -> set[str]:
        """What a switch must write. Where only one file differs, it takes one step, and a model always loads."""
        small = [name for name in staged if name in self.content and record.files[name].size <= LARGEST_COMPARED]
        differing = set(staged) - {name for name in small if self.is_intact(name, record.files[name], lambda _: None)}
        return differing if len(differing | self.doomed()) <= 1 else differing | set(filter(is_entry, staged))

    def _begin_switch(self, record: Record, staged: Collection[str], incoming: Collection[str]) -> set[str]:
        """Returns the files that must go."""
        outgoing = self.doomed() | (self.content.keys() & set(incoming))
        kept = {name: file for name, file in self._stamped(record, {}).files.items() if name not in staged}
        journal = Journal(fingerprint=record.fingerprint, kept=kept, replaced=sorted({*outgoing, *staged}))
        self.home.confirm_lock()
        self.home.keeps_journal = True
        self.home.write_journal(journal.model_dump_json().encode())
        return outgoing

    def _stamped(self, record: Record, new: Mapping[str, str]) -> Record:
        """The record with the stamps of the files just written, and of the versions that were found intact."""
        stamps = {**{name: self._stamp(file) for name, file in self.content.items() if file}, **new}
        files = {name: file.model_copy(update={"stamp": stamps.get(name)}) for name, file in record.files.items()}
        return record.model_copy(update={"files": files})
