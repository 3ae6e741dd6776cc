"""A plan, its destination and its staging, with what is done and what is left."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from ...errors import BadWeightsError, CheckFailedError, DamagedDownloadError
from ...storage import File, Folder, Range, Storage
from ..destination import Destination, open_destination
from ..destination.disk import DiskDestination
from ..job import Job
from ..manifest import Entry, HashedRange
from ..plan.planning import Blueprint
from ..plan.units import Unit, source_ranges
from ..record import RecordedFile
from ..staging import DiskStaging, Staging
from . import sameness

SPOIL_STAGING = (BadWeightsError, CheckFailedError, DamagedDownloadError)


@dataclass
class Workload:
    """`reused` files are intact at the destination, and `altered` ones are not. `units` leave out the former."""

    blueprint: Blueprint
    destination: Destination
    staging: Staging
    inputs: dict[str, str]
    is_up_to_date: bool = False  # the destination is already this job's whole output
    reused: dict[str, RecordedFile] = field(default_factory=dict)
    altered: list[str] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    finished: dict[int, Entry] = field(default_factory=dict)
    written: list[Unit] = field(default_factory=list)
    bytes_to_download: int = 0

    def output_folder(self, storage: Storage) -> Folder:
        """The finished output: staged or, if there was nothing to write, published. It may be on any storage."""
        is_local = isinstance(self.destination, DiskDestination)
        is_alone = self.destination.content.keys() <= {self.destination.record_name, *self.reused}
        if is_local and self.is_up_to_date and is_alone and not self.destination.file_name:
            return Folder(storage, self.destination.location)
        has_links_to_reused = is_local and not self.is_up_to_date and self.staging is self.destination.home
        if isinstance(self.staging, DiskStaging) and (has_links_to_reused or not self.reused):
            return Folder(storage, str(self.staging.files))
        return Folder(
            storage, storage.join(self.staged | {name: [self.destination.range_of(name)] for name in self.reused})
        )

    @cached_property
    def staged(self) -> dict[str, list[Range]]:
        """Where the bytes of each new file lie, once all units are finished."""
        return self.staging.ranges(self.new_files(), self.finished.values())

    def written_parts(self) -> dict[str, list[HashedRange]]:
        """Of each new file, in its order."""
        parts: dict[str, list[HashedRange]] = {name: [] for name in self.new_files()}
        for entry in self.finished.values():
            for name, written in entry.files.items():
                parts[name] += written.parts
        return {name: sorted(own, key=attrgetter("offset")) for name, own in parts.items()}

    def new_files(self) -> dict[str, int]:
        return {name: file.size for name, file in self.blueprint.plan.files.items() if name not in self.reused}

    def lock(self) -> None:
        self.destination.lock(self.staging)

    def close(self, error: BaseException | None) -> None:
        keep = error is not None and not isinstance(error, SPOIL_STAGING) and not self.destination.is_published
        try:
            self.staging.close(keep_finished_units=keep)
        finally:
            self.destination.home.close(keep_finished_units=keep)

    def reuse(self, job: Job, files: dict[str, RecordedFile]) -> None:
        plan = self.blueprint.plan
        self.reused = files
        self.units = [unit.without(files) for unit in plan.units]
        must_tidy = job.recipe.overwrite and self.destination.doomed()
        self.is_up_to_date = self.destination.holds(plan) and files.keys() == plan.files.keys() and not must_tidy

    def is_finished(self, unit: Unit) -> bool:
        return not unit.sizes or unit.number in self.finished

    def pending(self) -> list[Unit]:
        return [unit for unit in self.units if not self.is_finished(unit)]

    def waves(self) -> list[list[Unit]]:
        """The units of a wave can be written at once, when the wave before it has ended."""
        return [[unit for unit in self.units if unit.is_last == last] for last in (False, True)]

    def copy_ranges(self) -> Iterator[Range]:
        for copy in self.blueprint.draft.expected.copies:
            yield from (*copy.kept.ranges(), *copy.other.ranges())

    def source_files(self) -> set[File]:
        return {source.file for source in (*source_ranges(self.blueprint.plan.units), *self.copy_ranges())}


def open_workload(job: Job, blueprint: Blueprint) -> Workload:
    """With nothing looked at, locked or reused yet."""
    source = blueprint.draft.source
    files = (*source.checkpoint.weight_files(), *source.checkpoint.side_files.values())
    inputs = {str(source.folder), *(file.location for file in files)}
    inputs |= {os.path.expanduser(job.recipe.config)} if job.recipe.config else set()
    destination, staging = open_destination(job, blueprint.plan.output, inputs)
    return Workload(destination.adapt(blueprint), destination, staging, sameness.inputs_of(job, destination.location))
