"""The refusal of NaN and infinity, for a job in which no `bytes` check has just looked for them."""

from ...checks import Report
from ...checks.bytes import values
from ...checks.bytes.comparison import Comparer
from ...checks.run_state import labelled_with_state
from ...hazards import require_allowed
from ..job import Job
from .validation import standing_report
from .workload import Workload


def require_finite(job: Job, work: Workload, report: Report) -> None:
    """The weights are read again only if writing, or the published report, gives cause."""
    if job.recipe.validate != "none" and not standing_report(job, work):
        return
    if "non-finite" in report.allowed and "non-finite" in job.recipe.allow:
        return
    if _doubts_published_files(work) or not all(entry.is_finite for entry in work.finished.values()):
        tensors = labelled_with_state(work.blueprint.draft.expected).tensors
        job.storage.fetch(span for tensor in tensors.values() for span in tensor.ranges())
        comparer = Comparer(job.storage.read_into, job.memory, lambda _size: job.advance("validate", 0))
        hazards = values.non_finite_hazards(tensors, comparer.non_finite(tensors), comparer)
        require_allowed(hazards, job.recipe.allow)
        report.accept(hazards)


def _doubts_published_files(work: Workload) -> bool:
    """The first release, whose records have no `inputs`, did not refuse such values."""
    record = work.destination.record
    return bool(work.reused and record and (record.inputs is None or "non-finite" in record.report.allowed))
