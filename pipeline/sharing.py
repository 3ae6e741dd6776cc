"""Lets other workers write units of a job, or check its output, through its staging.

Plans are deterministic, so the other worker makes its own from the pinned source and compares fingerprints.
"""

from pydantic import BaseModel

from ..errors import BadInputError
from .destination import Destination
from .job import Job
from .planning import plan_job
from .workload import Workload, _staging_of


class Ticket(BaseModel):
    """With the recipe, all that another worker needs. It is small and holds no secret."""

    source: str
    fingerprint: str
    unit_size: int
    reused: list[str]


def ticket_for(job: Job, work: Workload) -> Ticket:
    return Ticket(
        source=work.blueprint.draft.source.folder.location,
        fingerprint=work.blueprint.plan.fingerprint,
        unit_size=job.unit_size,
        reused=sorted(work.reused),
    )


def join(job: Job, ticket: Ticket) -> Workload:
    """The ticket's workload, inside `with job`. The job that gave the ticket keeps the lock, and alone publishes."""
    job.source, job.unit_size = ticket.source, ticket.unit_size
    blueprint = plan_job(job)
    if blueprint.plan.fingerprint != ticket.fingerprint:
        raise BadInputError(f"This worker plans other files from {ticket.source} than the job that it would help.")
    staging = _staging_of(job, blueprint)
    work = Workload(blueprint, Destination(staging.destination), staging)
    candidates = work.destination.candidates(blueprint.plan)
    work.reuse({name: candidates[name] for name in ticket.reused})
    collect(job, work)
    work.written.clear()
    return work


def collect(job: Job, work: Workload) -> None:
    """Count as finished the units that other workers have written since."""
    for unit in work.pending():
        if entry := work.staging.claimed_entry(unit):
            work.finished[unit.number] = entry
            work.written.append(unit)
