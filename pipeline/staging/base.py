"""What every kind of staging offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from ...errors import BadInputError
from ...storage import Range
from ..manifest import Entry, Receipt, StagedObject, WrittenRanges
from ..plan.units import Plan, Unit

SUFFIX = ".ckptflow"
RECEIPTS = "receipts"
JOURNAL = "publishing.json"  # the destination's; see destination/switch.py


class Sink(Protocol):
    """Takes a unit's share of one lane of a file, in the file's order."""

    def write(self, offset: int, data: memoryview, origin: Range | None) -> None:
        """`origin` is the source range that holds these same bytes, if there is one."""

    def end(self) -> None:
        """No more bytes will come."""

    def sync(self) -> list[StagedObject]:
        """Returns once the bytes are durable."""


class Staging(ABC):
    """One job holds the lock and lays the staging out. Other workers may then write units of the same plan."""

    location: str
    keeps_journal = True  # and what else an unfinished switch of the destination has put here

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def lock(self) -> None:
        """Does nothing if this object holds the lock."""

    @abstractmethod
    def confirm_lock(self) -> None:
        """Raise if the lock has passed to another job."""

    @abstractmethod
    def close(self, *, keep_finished_units: bool) -> None:
        """Tidy up and give up the lock, if it is held. Never raises."""

    @abstractmethod
    def read_journal(self) -> bytes | None: ...

    @abstractmethod
    def write_journal(self, content: bytes) -> None: ...

    @abstractmethod
    def claimed_entries(self, units: Iterable[Unit]) -> dict[int, Entry]:
        """By unit number. A unit whose entry is absent or unreadable is simply not finished."""

    @abstractmethod
    def is_intact(self, entry: Entry, advance: Callable[[int], None]) -> bool:
        """Whether the staged bytes bear out a claim."""

    @abstractmethod
    def room_needed(self, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        """The local disk space that these files still need."""

    @abstractmethod
    def lay_out(self, plan: Plan, units: Sequence[Unit], finished: Collection[Entry]) -> None:
        """Make room for these units, and remove all else. Receipts stay while any unit is finished."""

    @abstractmethod
    def laid_out_plan(self) -> str | None:
        """The fingerprint of the plan that was last laid out."""

    @abstractmethod
    def sinks(
        self, plan: Plan, unit: Unit, memory: int, *, is_read_back: bool = False
    ) -> AbstractContextManager[Callable[[str], Sink]]:
        """What makes a new sink for a file of the unit. One that `is_read_back` stays at hand until `release`."""

    @abstractmethod
    def add_entry(self, entry: Entry) -> None: ...

    @abstractmethod
    def read_receipts(self, names: Collection[str]) -> Iterable[bytes | None]: ...

    @abstractmethod
    def write_receipt(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def parts(self, name: str, size: int, written: WrittenRanges) -> list[Range]:
        """Where each part that a unit wrote of a file can be read, while other units are being written."""

    @abstractmethod
    def ranges(self, sizes: Mapping[str, int], finished: Collection[Entry]) -> dict[str, list[Range]]:
        """Where the bytes of these files lie, once all units are finished."""

    def release(self, spans: Iterable[Range]) -> None:  # noqa: B027
        """These `parts` will not be read again soon."""

    def rewritten(self, units: Sequence[Unit], finished: Mapping[int, Entry]) -> list[int]:
        """The finished units whose bytes another worker has written since, or begun to."""
        return []

    def receipts(self, fingerprints: Iterable[str]) -> dict[str, Receipt]:
        """A check whose receipt is absent or unreadable is simply not done."""
        found = {}
        for content in self.read_receipts({f"{fingerprint}.json" for fingerprint in fingerprints}):
            with suppress(ValidationError):
                receipt = Receipt.model_validate_json(content or b"")
                found[receipt.fingerprint] = receipt
        return found

    def add_receipt(self, plan: Plan, receipt: Receipt) -> None:
        self.require_wanted(plan)
        self.write_receipt(f"{receipt.fingerprint}.json", receipt.model_dump_json().encode())

    def require_wanted(self, plan: Plan) -> None:
        """Fences off the workers of a job that has ended."""
        self.require_plan(plan)

    def require_plan(self, plan: Plan) -> None:
        if self.laid_out_plan() != plan.fingerprint:
            raise BadInputError(
                f"The staging at {self} is not this job's: this worker cannot reach it, or the job has ended. "
                "Workers share work through --staging, on S3 or in a folder that all of them mount at one path."
            )


def parse_entry(content: bytes | None, unit: Unit) -> Entry | None:
    try:
        entry = Entry.model_validate_json(content or b"")
    except ValidationError:
        return None
    sizes = {name: sum(part.size for part in written.parts) for name, written in entry.files.items()}
    return entry if (entry.fingerprint, sizes) == (unit.fingerprint, unit.sizes) else None
