"""An S3 destination. S3 cannot rename, so publishing is a switch of objects that are with the server already.

Before an old object is touched, every new file is a whole object beside the destination, if the store can copy it.
"""

import threading
import uuid
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ...errors import BadInputError
from ...storage import File, Range
from ...storage.retries import Retrier
from ...storage.s3 import s3_origin
from ...storage.s3.s3_client import CONNECTIONS, Key, S3Client, Stat
from ...storage.s3.s3_upload import SMALLEST_PART
from ...storage.threads import map_in_threads, with_grace
from ...storage.uploads.s3_assembly import HELD, Assembly, is_whole_object
from ...storage.uploads.s3_rehearsal import Abilities, rehearse_copying, rehearse_parts, rehearse_writing
from ..job import Job
from ..plan.units import Plan
from ..record import Record, RecordedFile
from ..staging import Staging
from ..staging.base import SUFFIX
from ..staging.bucket import REHEARSAL, WHOLE, BucketStaging
from . import one_file
from .base import Content, Destination
from .switch import in_turns, is_entry

GRACE_SECONDS = 10


class BucketDestination(Destination):
    home: BucketStaging

    def __init__(self, job: Job, location: str, file_name: str | None) -> None:
        key = Key.parse(location)
        parent, slash, name = key.path.rpartition("/")
        if not name:
            raise BadInputError(f"The destination {location} is a whole bucket. Give a prefix in it.")
        sibling = Key(key.bucket, f"{parent}{slash}.{name}{SUFFIX}")
        super().__init__(job, location, BucketStaging(job.storage, str(sibling), location), file_name)
        self._key = Key(key.bucket, parent) if file_name else key
        self._client = job.storage.s3
        self._abilities = Abilities()

    def _read(self) -> tuple[Record | None, Content]:
        objects, _ = self._client.list(self._key, deep=True, starting=self.file_name or "")
        has_record = self.record_name in objects
        record = Record.parse(self._client.read(self._key / self.record_name)) if has_record else None
        self._read_journal(has_record)
        if self.file_name:
            own = one_file.own_names(self.file_name, [*self._planned, *self._listed(record)])
            objects = {name: stat for name, stat in objects.items() if name.partition("/")[0] in own}
        return record, {name: s3_origin.pin(self._key / name, stat) for name, stat in objects.items()}

    def prepare(self, staging: Staging, sizes: Mapping[str, int]) -> None:
        name = max(sizes, key=sizes.__getitem__, default=self.record_name)
        uploads, scratch, target = self.home.uploads, self.home.root / REHEARSAL, self._key / name
        is_large, is_on_s3 = sizes.get(name, 0) > HELD, isinstance(staging, BucketStaging)
        if is_large and (is_on_s3 or self._replaces(sizes)):
            may_be_unequal = is_on_s3 and sizes[name] > 2 * SMALLEST_PART
            self._abilities = rehearse_copying(uploads, scratch, target, in_unequal_parts=may_be_unequal)
            if is_on_s3 and not self._abilities.copies_parts:
                self._job.progress.say(f"The store of {self} copies no parts, so the output will be sent twice.")
        else:
            rehearse_writing(uploads, target)
            if is_large:
                rehearse_parts(uploads, scratch)

    def _replaces(self, names: Collection[str]) -> bool:
        return bool(self.doomed() or self.content.keys() & set(names))

    def recorded_at(self) -> float:
        return self._client.written_at(self._key / self.record_name)

    def _stamp(self, file: File) -> str:
        return s3_origin.etag_of(file)

    def candidates(self, plan: Plan) -> dict[str, RecordedFile]:
        """Another model's entry files must go during the switch, even where the new ones are equal."""
        stay = self.is_own or self._begun(plan)
        return {name: file for name, file in super().candidates(plan).items() if stay or not is_entry(name)}

    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        if self.is_published:
            return
        self._catch_up(record.files.keys() - staged.keys())
        incoming = self._incoming(record, staged)
        assembly = self._prepare({name: staged[name] for name in incoming})
        self._catch_up(record.files.keys() - incoming)
        self.note_changes(staged)
        outgoing = self._begin_switch(record, staged, incoming)
        self.is_publishing = True
        hinge = self._hinge(record, outgoing, incoming)
        before = {self._key / name: s3_origin.etag_of(self.range_of(name).file) for name in hinge}

        def switch(give_up: threading.Event) -> None:
            client, etags = self._client.using(Retrier(give_up)), dict[str, str]()
            for names in ([self.record_name], *reversed(in_turns(outgoing - hinge))):
                client.delete(self._key / name for name in names)
            for names in ([*hinge], *in_turns(incoming - hinge)):
                keys = [self._key / name for name in names]
                complete = partial(assembly.complete, client, before)
                etags |= zip(names, map_in_threads(complete, keys, CONNECTIONS, give_up), strict=True)
            self._put_record(client, self._stamped(record, etags))
            self.is_published, self.home.keeps_journal = True, False

        with_grace(switch, self._job.stop, GRACE_SECONDS)

    def _hinge(self, record: Record, outgoing: set[str], incoming: set[str]) -> set[str]:
        """One old object that is not deleted but written over, before any other is written. So something stays."""
        both = outgoing & incoming
        if self.file_name in both or len(outgoing | incoming) == 1:
            return both & {self.file_name} or both
        return set(sorted((name for name in both if not is_entry(name)), key=lambda name: record.files[name].size)[-1:])

    def _prepare(self, files: Mapping[str, Sequence[Range]]) -> Assembly:
        """The new files, each one request away from its place."""
        joins = self._replaces(files) and self._abilities.copies_parts
        in_pieces = {name: ranges for name, ranges in files.items() if joins and not is_whole_object(ranges)}
        total = sum(item.size for group in (files, in_pieces) for ranges in group.values() for item in ranges)
        self._job.progress.begin("upload", total)
        assembly, whole = self._assembly(), {**files, **self._join(in_pieces)}
        assembly.prepare({self._key / name: ranges for name, ranges in whole.items()}, copies=joins)
        return assembly

    def _join(self, files: Mapping[str, Sequence[Range]]) -> dict[str, list[Range]]:
        """Make each file one object in staging. A store that will not complete an upload says so here."""
        if not files:
            return {}
        earlier, _ = self._client.list(self.home.root / WHOLE, deep=True)
        keys = {name: self.home.root / WHOLE / uuid.uuid4().hex for name in files}
        assembly = self._assembly()
        assembly.prepare({keys[name]: ranges for name, ranges in files.items()})
        complete = partial(assembly.complete, self._client, {})
        etags = map_in_threads(complete, keys.values(), CONNECTIONS, self._job.stop)
        self._client.delete(self.home.root / WHOLE / name for name in earlier)
        return {
            name: [s3_origin.pin(key, Stat(sum(item.size for item in files[name]), etag)).whole]
            for (name, key), etag in zip(keys.items(), etags, strict=True)
        }

    def _assembly(self) -> Assembly:
        job = self._job
        return Assembly(
            job.storage.outputs, self.home.uploads, self._abilities, job.memory, partial(job.advance, "upload")
        )

    def write_record(self, record: Record) -> None:
        self._put_record(self._client, self._stamped(record, {}))

    def _put_record(self, client: S3Client, record: Record) -> None:
        self.home.confirm_lock(client)
        client.put(self._key / self.record_name, record.render())
