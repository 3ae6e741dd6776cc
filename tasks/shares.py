"""Shares out the units of writing, or of checking, among the workers of the CPU pool."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

from ..pipeline.job import Phase
from ..pipeline.plan.units import Unit
from ..pipeline.run.check_units import CheckUnit
from ..pipeline.run.output_check import OutputCheck
from .child_runs import Crew, Helper
from .client.runs import CHECK_SHARE, Notes, failure_of

Item = TypeVar("Item", Unit, CheckUnit)

WORTH_SHARING = 0.25  # of one worker's share


@dataclass(frozen=True)
class Chore(Generic[Item]):
    """`do` works in this run. `collect` takes note of what other workers have finished."""

    deployment: str
    name: str
    phase: Phase
    verb: str
    do: Callable[[list[Item]], None]
    collect: Callable[[], None]
    unfinished: Callable[[list[Item]], list[Item]]


def check_all(crew: Crew, check: OutputCheck) -> None:
    """Each worker has checked what it wrote. What is left is usually too little to start other runs for."""
    left, whole = (sum(unit.size for unit in units) for units in (check.pending(), check.units))
    if check.is_staged and left > WORTH_SHARING * whole / crew.attempt.job.recipe.workers:
        chore = Chore(CHECK_SHARE, "check", "validate", "passed", check.run, check.collect, check.pending)
        share_out(crew, chore, check.units)
    else:
        check.run(check.units)


def divide(units: list[Item], workers: int) -> list[list[Item]]:
    """At most `workers` runs of neighbouring units, so that each worker downloads a part of the source of its own."""
    shares = groupby(enumerate(units), lambda item: item[0] * min(workers, len(units)) // len(units))
    return [[unit for _, unit in share] for _, share in shares]


def share_out(crew: Crew, chore: Chore[Item], units: list[Item]) -> None:
    """The job's own run is the first of the workers, and takes over what no other worker finishes.

    So a pool that is full of jobs, each waiting for its helpers, cannot deadlock.
    """
    job, shown = crew.attempt.job, 0
    others = divide(chore.unfinished(units), job.recipe.workers)[1:]
    helpers = [
        crew.start(chore.deployment, f"{chore.name}-{number}", units=[unit.number for unit in share])
        for number, share in enumerate(others, 2)
    ]
    given, outstanding = {unit.number for share in others for unit in share}, list(range(len(others)))

    def show_progress() -> None:
        nonlocal shown
        done = max(shown, sum(Notes.of(helper.run).done for helper in helpers))
        job.progress.advance(chore.phase, done - shown)
        shown = done

    def due() -> list[int]:
        waited = crew.policy.share_wait
        return [at for at in outstanding if helpers[at].state.is_final() or helpers[at].seconds_waiting > waited]

    crew.attempt.watchers.append(show_progress)
    try:
        chore.do([unit for unit in units if unit.number not in given])
        while outstanding:
            crew.wait(lambda: bool(due()))
            for at in due():
                outstanding.remove(at)
                _finish(crew, chore, helpers[at], others[at])
    finally:
        crew.attempt.watchers.remove(show_progress)
    show_progress()


def _finish(crew: Crew, chore: Chore[Item], helper: Helper, share: list[Item]) -> None:
    say, why = crew.attempt.job.progress.say, str(failure_of(helper.run) or "Its units are not in staging.")
    if not helper.state.is_final():
        why = f"No worker was free for {crew.policy.share_wait:g} s."
        crew.dismiss(helper)
    if refusal := helper.refusal:
        raise refusal
    chore.collect()
    if left := chore.unfinished(share):
        say(f"{helper.name} left {len(left)} of {len(share)} units to this worker. {why}")
    else:
        say(f"{helper.worker} {chore.verb} {helper.name}: {len(share)} units.")
    chore.do(left)
