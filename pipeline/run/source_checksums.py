"""Holds the Hub's files against their checksums as the bytes check reaches them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from ...storage import File, Range
from ...storage.files import has_checksum, merge_ranges
from ..job import Job
from ..plan.units import source_ranges
from .workload import Workload


class SourceChecksums:
    """A file can be confirmed only where it is downloaded whole. One of several workers downloads just its `share`."""

    def __init__(self, job: Job, work: Workload, share: Iterable[Range]) -> None:
        self._job = job
        self._share = share if job.recipe.workers > 1 else source_ranges(work.blueprint.plan.units)

    def can_tell(self, read: Iterable[Range]) -> bool:
        """Whether `unconfirmed` would download nothing ahead of the writers."""
        wanted = [span for file in _with_checksums(read) for span in self._wanted.get(file, ())]
        return not self._job.storage.bytes_to_fetch(wanted)

    def unconfirmed(self, read: Iterable[Range]) -> list[str]:
        """Raises for a damaged file, so no receipt can rest on one."""
        files = _with_checksums(read)
        self._job.storage.fetch([span for file in files for span in self._wanted.pop(file, ())])
        return [file.location for file in self._job.storage.confirm(files, lambda _: self._job.advance("checksum", 0))]

    @cached_property
    def _wanted(self) -> dict[File, list[Range]]:
        wanted = defaultdict(list)
        for span in () if self._job.storage.is_streaming else merge_ranges(self._share):
            wanted[span.file].append(span)
        return wanted


def _with_checksums(read: Iterable[Range]) -> set[File]:
    return set(filter(has_checksum, {span.file for span in read}))
