"""`ckptflow run`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...errors import CkptflowError
from ...flows.launch import launch
from ...pipeline.job import Job
from ...pipeline.locations import hub_name
from ...pipeline.recipe import Recipe
from ..terminal import ProgressBars
from .options import DEFAULT_MACHINE, Machine
from .outcomes import Outcome, show_outcomes


def run(
    file: Path,
    /,
    *,
    direct: bool = False,
    dry_run: bool = False,
    json: bool = False,
    machine: Machine = DEFAULT_MACHINE,
) -> int:
    """Run the jobs of a YAML file, and end with a table of outcomes.

    Parameters
    ----------
    file
        Has any of defaults, matrix, exclude and jobs.
    direct
        Run the steps in this process, without Prefect.
    dry_run
        Check each job and say what it would write, but move no weights.
    json
        Print the outcomes as one JSON object.
    """
    from ...pipeline.batch import read_recipes  # its YAML parser would slow every start

    recipes = [recipe.model_copy(update={"dry_run": True}) if dry_run else recipe for recipe in read_recipes(file)]
    return show_outcomes(list(_run_here(recipes, machine, direct)), json=json)


def _run_here(recipes: list[Recipe], machine: Machine, direct: bool) -> Iterator[Outcome]:
    """One after the other, so that each finds in the cache what those before it downloaded."""
    pins: dict[str, str] = {}
    for number, recipe in enumerate(recipes, 1):
        with ProgressBars() as progress:
            progress.say(f"Job {number} of {len(recipes)}: {recipe.source} to {recipe.destination}")
            job = machine.job(recipe, progress)
            job.source = _pinned(job, pins)
            yield Outcome.of(recipe, partial(launch, job, direct=direct, quiet=True))


def _pinned(job: Job, pins: dict[str, str]) -> str:
    """All jobs of one Hub source read the same commit, even if its branch moves meanwhile."""
    if (name := hub_name(job.source)) and name not in pins:
        with suppress(CkptflowError):  # the job will say what is wrong
            pins[name] = job.storage.open(job.source).location
    return pins.get(name or "", job.source)
