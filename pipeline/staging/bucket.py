"""Staging on S3. An object cannot be written in the middle, so each run of bytes that a unit writes is an object.

lock        the lease of the one job that may write
plan        the fingerprint of the plan that was laid out
units/      the objects, under their unit's fingerprint and a name that no other attempt uses
manifest/   an entry per finished unit, named by its fingerprint
receipts/   a receipt per passed unit of the bytes check, and per layer that the logits check has run
uploads/    the keys at which multipart uploads were started
whole/      the output's files as one object each, where they replace others
rehearsal/  small objects that show what the store can do
"""

import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from ...errors import CheckFailedError, CkptflowError
from ...storage import Range, Storage
from ...storage.retries import Retrier
from ...storage.s3 import s3_origin
from ...storage.s3.lease import Lease
from ...storage.s3.s3_client import CONNECTIONS, Key, S3Client, Stat
from ...storage.s3.s3_upload import SMALLEST_PART, ObjectWriter, PartSender, Uploads
from ...storage.threads import map_in_threads
from ...storage.uploads.s3_rehearsal import rehearse_parts
from ..manifest import Entry, StagedObject, WrittenRanges, lie_end_to_end
from ..plan.units import Plan, Unit
from .base import JOURNAL, RECEIPTS, Sink, Staging, parse_entry

LOCK = "lock"
WHOLE = "whole"
REHEARSAL = "rehearsal"
HASTY_SECONDS = 5


class BucketStaging(Staging):
    def __init__(self, storage: Storage, root: str, guarded: object) -> None:
        self.root, self.location = Key.parse(root), root
        self._client, self._guarded = storage.s3, guarded
        self.uploads = Uploads(self._client, self.root / "uploads")
        self._lease: Lease | None = None

    def exists(self) -> bool:
        return any(self._client.list(self.root, deep=False))

    def lock(self) -> None:
        if not self._lease:
            self._lease = Lease(self._client, self.root / LOCK, self._guarded)
            self.confirm_lock()  # shows that it can be renewed

    def confirm_lock(self, client: S3Client | None = None) -> None:
        if self._lease:
            self._lease.confirm(client or self._client)

    def close(self, *, keep_finished_units: bool) -> None:
        if not (lease := self._lease):
            return
        self._lease = None
        # The job's own stop flag may be set. What a stopped job has no time to tidy, the next one does.
        give_up = threading.Event()
        client, timer = self._client.using(Retrier(give_up)), threading.Timer(HASTY_SECONDS, give_up.set)
        if keep_finished_units:
            timer.start()
        try:
            with suppress(CkptflowError):
                lease.confirm(client)
                Uploads(client, self.uploads.notes).abort_all()
                self._tidy(client, keep_finished_units)
        finally:
            lease.release(client)
            timer.cancel()

    def _tidy(self, client: S3Client, keep_finished_units: bool) -> None:
        names = client.list(self.root, deep=True)[0].keys() - {LOCK}
        entries = {name for name in names if name.startswith("manifest/")}
        of_switch = {name for name in names if name.partition("/")[0] in (JOURNAL, WHOLE)}
        groups = [] if keep_finished_units and entries else [entries, names - entries - of_switch]
        for group in groups if self.keeps_journal else [*groups, of_switch]:
            client.delete(self.root / name for name in group)

    def read_journal(self) -> bytes | None:
        return self._client.read(self.root / JOURNAL)

    def write_journal(self, content: bytes) -> None:
        self._client.put(self.root / JOURNAL, content)

    def claimed_entries(self, units: Iterable[Unit]) -> dict[int, Entry]:
        present, _ = self._client.list(self.root / "manifest", deep=True)
        claimed = [unit for unit in units if f"{unit.fingerprint}.json" in present]
        contents = map_in_threads(
            lambda unit: self._client.read(self._entry_key(unit.fingerprint)),
            claimed,
            CONNECTIONS,
            self._client.retry.stop,
        )
        found = {unit.number: parse_entry(content, unit) for unit, content in zip(claimed, contents, strict=True)}
        return {number: entry for number, entry in found.items() if entry}

    @cached_property
    def _objects(self) -> dict[str, Stat]:
        return self._client.list(self.root / "units", deep=True)[0]

    def is_intact(self, entry: Entry, advance: Callable[[int], None]) -> bool:
        """An object cannot change without its ETag, so nothing is read."""
        for written in entry.files.values():
            if [(item.offset, item.size) for item in written.objects] != [(p.offset, p.size) for p in written.parts]:
                return False
            if any(self._objects.get(item.name) != (item.size, item.etag) for item in written.objects):
                return False
            advance(sum(item.size for item in written.objects))
        return True

    def room_needed(self, sizes: Mapping[str, int]) -> list[tuple[Path, int]]:
        return []

    def lay_out(self, plan: Plan, units: Sequence[Unit], finished: Collection[Entry]) -> None:
        self._client.put(self.root / "plan", plan.fingerprint.encode())
        self.uploads.abort_all()
        if any(size > SMALLEST_PART for unit in units for size in unit.sizes.values()):
            rehearse_parts(self.uploads, self.root / REHEARSAL)
        if not finished:
            self._client.delete(self.root / RECEIPTS / name for name in self._receipt_names())
        entries = {self._entry_key(entry.fingerprint) for entry in finished}
        present, _ = self._client.list(self.root / "manifest", deep=True)
        self._client.delete({self.root / "manifest" / name for name in present} - entries)
        current = {unit.fingerprint for unit in units}  # a worker of an earlier attempt may be about to claim these
        self._client.delete(self.root / "units" / name for name in self._objects if name.split("/")[0] not in current)

    def laid_out_plan(self) -> str | None:
        return (self._client.read(self.root / "plan") or b"").decode(errors="replace") or None

    @contextmanager
    def sinks(
        self, plan: Plan, unit: Unit, memory: int, *, is_read_back: bool = False
    ) -> Iterator[Callable[[str], Sink]]:
        self.require_wanted(plan)
        with closing(PartSender(memory)) as sender:
            yield lambda name: _BucketSink(self, sender, unit, unit.sizes[name])

    def require_wanted(self, plan: Plan) -> None:
        if self._lease:
            self._lease.require_held()
        else:
            self.require_plan(plan)

    def add_entry(self, entry: Entry) -> None:
        self._client.put(self._entry_key(entry.fingerprint), entry.model_dump_json().encode())

    def read_receipts(self, names: Collection[str]) -> Iterable[bytes | None]:
        keys = [self.root / RECEIPTS / name for name in self._receipt_names() if name in names]
        return map_in_threads(self._client.read, keys, CONNECTIONS, self._client.retry.stop)

    def write_receipt(self, name: str, content: bytes) -> None:
        self._client.put(self.root / RECEIPTS / name, content)

    def _receipt_names(self) -> Collection[str]:
        return self._client.list(self.root / RECEIPTS, deep=True)[0]

    def parts(self, name: str, size: int, written: WrittenRanges) -> list[Range]:
        return [self._whole(item) for item in written.objects]

    def ranges(self, sizes: Mapping[str, int], finished: Collection[Entry]) -> dict[str, list[Range]]:
        objects: dict[str, list[StagedObject]] = {name: [] for name in sizes}
        for entry in finished:
            for name, written in entry.files.items():
                objects[name] += written.objects
        return {name: self._end_to_end(name, sizes[name], found) for name, found in objects.items()}

    def _end_to_end(self, name: str, size: int, objects: list[StagedObject]) -> list[Range]:
        ordered = sorted(objects, key=lambda item: item.offset)
        if not lie_end_to_end(ordered, size):
            raise CheckFailedError(f"The staged objects at {self} do not add up to {name}.")
        return [self._whole(item) for item in ordered]

    def _whole(self, item: StagedObject) -> Range:
        return s3_origin.pin(self.root / "units" / item.name, Stat(item.size, item.etag)).whole

    def _entry_key(self, fingerprint: str) -> Key:
        return self.root / "manifest" / f"{fingerprint}.json"


class _BucketSink:
    def __init__(self, staging: BucketStaging, sender: PartSender, unit: Unit, size: int) -> None:
        self._staging, self._sender, self._unit, self._size = staging, sender, unit, size
        self._objects: list[StagedObject] = []
        self._writer: ObjectWriter | None = None
        self._name, self._start = "", 0

    def write(self, offset: int, data: memoryview, origin: Range | None) -> None:
        if self._writer and offset != self._start + self._writer.size:
            self.end()
        if not self._writer:
            self._name, self._start = f"{self._unit.fingerprint}/{uuid.uuid4().hex}", offset
            key = self._staging.root / "units" / self._name
            self._writer = ObjectWriter(self._staging.uploads, self._sender, key, self._size)
        self._writer.write(data)

    def end(self) -> None:
        if writer := self._writer:
            self._writer = None
            etag = writer.finish()
            self._objects.append(StagedObject(offset=self._start, size=writer.size, name=self._name, etag=etag))

    def sync(self) -> list[StagedObject]:
        self.end()
        return self._objects
