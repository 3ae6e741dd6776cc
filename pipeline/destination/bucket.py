"""An S3 destination. S3 cannot rename, so publishing is a short switch in an order that never shows a false model.

The new files are first copied into uploads that nobody can see. Then the old objects go, those that loaders look for
first. Then the uploads are completed, those that loaders look for last, and the record at the very end. A journal
lets the next run finish a switch that was cut off.
"""

import threading
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...errors import BadInputError
from ...storage import File, Range, s3
from ...storage.folder import FILE_SUFFIXES
from ...storage.retries import Retrier
from ...storage.s3_assembly import Assembly
from ...storage.s3_client import CONNECTIONS, Key, S3Client
from ...storage.threads import map_in_threads, with_grace
from ..job import Job
from ..plan import Plan
from ..record import Record, RecordedFile
from ..staging import Staging
from ..staging.base import SUFFIX
from ..staging.bucket import JOURNAL, BucketStaging
from . import one_file
from .base import Content, Destination

GRACE_SECONDS = 10
# By their base names, in the order in which they are written. No format loads without one of these.
ENTRY_FILES = (
    *(".metadata", "metadata.json", "*.index.json", "*.yaml", "io.json", "config.json", "params.json", "latest_*"),
    *(f"*{suffix}" for suffix in FILE_SUFFIXES),
)


class Journal(BaseModel):
    """A switch to the plan `fingerprint` has begun. It keeps the files `kept`, and may delete `replaced`."""

    format_version: Literal[1] = 1
    fingerprint: str
    kept: dict[str, RecordedFile]
    replaced: list[str]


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
        self._journal: Journal | None = None

    def _read(self) -> tuple[Record | None, Content]:
        objects, _ = self._client.list(self._key, deep=True, starting=self.file_name or "")
        record = Record.parse(self._client.read(self._key / self.record_name)) if self.record_name in objects else None
        if self.file_name:
            own = one_file.own_names(self.file_name, self._planned, record)
            objects = {name: stat for name, stat in objects.items() if name.partition("/")[0] in own}
        return record, {name: s3.pin(self._key / name, stat) for name, stat in objects.items()}

    def look(self) -> None:
        super().look()
        try:  # the old record goes first and the new one comes last, so with a record no switch is under way
            content = None if self.record_name in self.content else self._client.read(self.home.root / JOURNAL)
            self._journal = Journal.model_validate_json(content) if content else None
        except ValidationError:
            self._journal = None
        self.home.keeps_journal = self._journal is not None

    def _stamp(self, file: File) -> str:
        return s3.etag_of(file)

    def _begun(self, plan: Plan) -> Journal | None:
        return self._journal if self._journal and self._journal.fingerprint == plan.fingerprint else None

    def require_replaceable(self, plan: Plan) -> None:
        if journal := self._begun(plan):
            self._require_nothing_lost(self._doomed([*plan.files, *journal.replaced]))
        else:
            super().require_replaceable(plan)

    def _held(self) -> str:
        return "what another job left while it was publishing" if self._journal else super()._held()

    def _recorded(self, plan: Plan) -> Mapping[str, RecordedFile]:
        if journal := self._begun(plan):
            return journal.kept
        # Another model's entry files must go during the switch, even where the new ones are equal.
        return {name: file for name, file in super()._recorded(plan).items() if self.holds(plan) or not _turn(name)}

    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        if self.is_published:
            return
        job = self._job
        job.progress.begin("upload", sum(record.files[name].size for name in staged))
        assembly = Assembly(job.storage.outputs, self.home.uploads, job.memory, partial(job.advance, "upload"))
        assembly.prepare({self._key / name: ranges for name, ranges in staged.items()})
        if not (job.recipe.overwrite or self.is_publishing):
            self.require_unchanged()
        replaced = self._begin_switch(record, record.files.keys() - staged.keys())

        def switch(give_up: threading.Event) -> None:
            client, etags = self._client.using(Retrier(give_up)), dict[str, str]()
            for names in ([self.record_name], *reversed(_in_turns(replaced))):
                client.delete(self._key / name for name in names)
            for names in _in_turns(staged):
                keys = [self._key / name for name in names]
                etags |= zip(
                    names, map_in_threads(partial(assembly.complete, client), keys, CONNECTIONS, give_up), strict=True
                )
            self._put_record(client, self._stamped(record, etags))
            self.is_published, self.home.keeps_journal = True, False

        with_grace(switch, job.stop, GRACE_SECONDS)

    def _begin_switch(self, record: Record, kept: Collection[str]) -> list[str]:
        """Returns the objects that must go."""
        _, present = self._read()
        for name in kept:
            if present.get(name) != self.content[name]:
                raise BadInputError(f"Something else wrote to {self._key / name} during the job. Run the job again.")
        replaced, files = sorted(present.keys() - {self.record_name, *kept}), self._stamped(record, {}).files
        journal = Journal(fingerprint=record.fingerprint, kept={name: files[name] for name in kept}, replaced=replaced)
        self.home.confirm_lock()
        self.is_publishing = self.home.keeps_journal = True
        self._client.put(self.home.root / JOURNAL, journal.model_dump_json().encode())
        return replaced

    def write_record(self, record: Record) -> None:
        self._put_record(self._client, self._stamped(record, {}))

    def _put_record(self, client: S3Client, record: Record) -> None:
        self.home.confirm_lock(client)
        client.put(self._key / self.record_name, record.render())


def _turn(name: str) -> tuple[int, ...]:
    """Empty for a file that is no entry. Entries in subfolders come before those that lead to them."""
    base = name.rpartition("/")[2]
    return next(((turn, -name.count("/")) for turn, entry in enumerate(ENTRY_FILES) if fnmatch(base, entry)), ())


def _in_turns(names: Collection[str]) -> list[list[str]]:
    return [list(group) for _, group in groupby(sorted(names, key=_turn), _turn)]
