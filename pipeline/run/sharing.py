"""Lets other workers write units of a job, or check its output, through its staging.

Plans are deterministic, so the other worker makes its own from the pinned source and compares fingerprints.
"""

from pydantic import BaseModel

from ...errors import BadInputError, some
from ..job import Job
from ..plan.planning import plan_job
from .survey import look
from .workload import Workload, open_workload


class Ticket(BaseModel):
    """With the recipe, all that another worker needs. It is small and holds no secret."""

    source: str
    fingerprint: str
    unit_size: int
    reused: list[str]
    lora: str | None = None


def ticket_for(job: Job, work: Workload) -> Ticket:
    draft = work.blueprint.draft
    return Ticket(
        source=draft.source.folder.location,
        fingerprint=work.blueprint.plan.fingerprint,
        unit_size=job.unit_size,
        reused=sorted(work.reused),
        lora=draft.adapter.location if draft.adapter else None,
    )


def join(job: Job, ticket: Ticket) -> Workload:
    """The ticket's workload; this creates nothing. The job that gave the ticket keeps the lock, and alone publishes."""
    job.source, job.lora, job.unit_size = ticket.source, ticket.lora, ticket.unit_size
    job.is_helper = True
    work = open_workload(job, plan_job(job))
    look(job, work)
    plan = work.blueprint.plan
    if plan.fingerprint != ticket.fingerprint:
        raise BadInputError(f"This worker plans other files from {ticket.source} than the job that it would help.")
    candidates = work.destination.candidates(plan)
    if missing := [name for name in ticket.reused if name not in candidates]:
        raise BadInputError(f"This worker cannot reach {some(missing)} at {work.destination}.")
    work.reuse(job, {name: candidates[name] for name in ticket.reused})
    if not work.is_up_to_date:
        work.staging.require_plan(plan)
        work.finished = work.staging.claimed_entries(work.pending())
    return work


def collect(job: Job, work: Workload) -> None:
    """Count as finished the units that other workers have written since."""
    claimed = work.staging.claimed_entries(work.pending())
    work.written += [unit for unit in work.units if unit.number in claimed]
    work.finished |= claimed
