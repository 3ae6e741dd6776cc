"""What a destination holds, and whether a job may replace that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ...errors import BadInputError, some
from ...storage import File, Range
from ..job import Job
from ..manifest import parts_match
from ..plan import Plan
from ..planning import Blueprint
from ..record import Record, RecordedFile, record_name
from ..staging import Staging
from . import one_file

Content = dict[str, File | None]  # by path; None for what is no plain file


class Destination(ABC):
    """`record` and `content` are as of the last `look`. `home` is the staging whose lock guards the destination.

    With a `file_name`, the destination is that file, and paths are relative to the folder around it.
    """

    def __init__(self, job: Job, location: str, home: Staging, file_name: str | None = None) -> None:
        self.file_name, self.record_name = file_name, record_name(file_name)
        self.location, self.home = location, home
        self.record: Record | None = None
        self.content: Content = {}
        self.is_published = False
        self.is_publishing = False
        self.notes: list[str] = []
        self._job = job
        self._planned: Collection[str] = ()

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def _read(self) -> tuple[Record | None, Content]: ...

    @abstractmethod
    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        """Change from the old content to the whole new one. The record's files that are not staged stay.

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

    def prepare(self, staging: Staging, reused: Collection[str]) -> None:  # noqa: B027
        """The last step before the first weight moves."""

    def room_needed(self, staging: Staging, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        return []

    def lock(self, staging: Staging) -> None:
        self.home.lock()
        staging.lock()

    def look(self) -> None:
        self.record, self.content = self._read()

    def require_unchanged(self) -> None:
        record, content = self._read()
        if (record, self._stamps(content)) != (self.record, self._stamps(self.content)):
            raise BadInputError(f"Something else wrote to {self} during the job. Run the job again.")

    def _stamps(self, content: Content) -> dict[str, str | None]:
        return {name: self._stamp(file) if file else None for name, file in content.items()}

    def _stamp(self, file: File) -> str | None:
        """The server's name for a version of a file, where a file cannot change without it."""
        return None

    def holds(self, plan: Plan) -> bool:
        """Whether it was made by the same plan, whatever has happened to its files since."""
        return self.record is not None and self.record.fingerprint == plan.fingerprint

    def require_replaceable(self, plan: Plan) -> None:
        """Without --overwrite, a job may only fill an empty place or repair its own output."""
        if self.holds(plan):
            self._require_nothing_lost(self._doomed(plan.files))
        elif self.content:
            raise BadInputError(f"The destination {self} already holds {self._held()}. Pass --overwrite to replace it.")

    def _require_nothing_lost(self, foreign: Collection[str]) -> None:
        if foreign:
            raise BadInputError(
                f"{self} has been changed, and writing it again would delete {some(sorted(foreign))}. "
                "Move those away, or pass --overwrite."
            )

    def _held(self) -> str:
        if self.record:
            return f"the output of another recipe, or of another version of the source ({self.record.source.location})"
        return some(sorted(self.content))

    def foreign_files(self, plan: Plan) -> list[str]:
        return sorted(self._doomed(plan.files))

    def _doomed(self, wanted: Collection[str]) -> set[str]:
        """The files that publishing would delete."""
        return self.content.keys() - {self.record_name, *wanted}

    def candidates(self, plan: Plan) -> dict[str, RecordedFile]:
        """Files that the record says are what the plan would write."""
        return {
            name: file
            for name, file in self._recorded(plan).items()
            if name in self.content and name in plan.files and file.fingerprint == plan.files[name].fingerprint
        }

    def _recorded(self, plan: Plan) -> Mapping[str, RecordedFile]:
        return self.record.files if self.record else {}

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

    def _stamped(self, record: Record, new: Mapping[str, str]) -> Record:
        """The record with the stamps of the files just written, and of the versions that were found intact."""
        stamps = {**self._stamps(self.content), **new}
        files = {name: file.model_copy(update={"stamp": stamps.get(name)}) for name, file in record.files.items()}
        return record.model_copy(update={"files": files})
