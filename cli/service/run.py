"""`ckptflow run`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ...deployments.launching.launch import launch, require_one_way
from ...errors import CkptflowError
from ...pipeline.job import Job, Progress, find_cache_dir
from ...pipeline.recipe import Recipe
from ...storage import Storage
from ...storage.opening import open_location
from ...storage.spelling import hub_name
from ..options import DEFAULT_MACHINE, Machine
from ..recipe_options import Options, given
from ..terminal import ProgressBars
from .outcomes import Outcome, show_outcomes


def run(
    file: Path,
    /,
    *,
    direct: bool = False,
    submit: bool = False,
    dry_run: bool = False,
    json: bool = False,
    machine: Machine = DEFAULT_MACHINE,
    options: Annotated[Options | None, Parameter(name="*", show=False)] = None,
) -> int:
    """Run the jobs of a YAML file, and end with a table of outcomes.

    Parameters
    ----------
    file
        Has any of defaults, matrix, exclude and jobs. An option of convert, such as --overwrite, applies to every job.
    direct
        Run the steps in this process, without Prefect.
    submit
        Hand all the jobs to the workers at once, and follow them.
    dry_run
        Check each job and say what it would write, but move no weights.
    json
        Print the outcomes as one JSON object.
    """
    from ...pipeline.recipe.job_files import read_recipes  # its YAML parser would slow every start

    require_one_way(direct, submit)
    machine.require_local(submit)
    recipes = read_recipes(file, Storage(find_cache_dir(machine.cache_dir)), given(options))
    recipes = [recipe.model_copy(update={"dry_run": True}) if dry_run else recipe for recipe in recipes]
    return show_outcomes(list(_submit(recipes) if submit else _run_here(recipes, machine, direct)), json=json)


def _run_here(recipes: list[Recipe], machine: Machine, direct: bool) -> Iterator[Outcome]:
    """One after the other, so that each finds in the cache what those before it downloaded."""
    pins: dict[str, str] = {}
    for number, recipe in enumerate(recipes, 1):
        with ProgressBars() as progress:
            progress.say(f"Job {number} of {len(recipes)}: {recipe.source} to {recipe.destination}")
            job = machine.job(recipe, progress)
            _pin(job, pins)
            yield Outcome.of(recipe, partial(launch, job, direct=direct, quiet=True))


def _submit(recipes: list[Recipe]) -> Iterator[Outcome]:
    from ...tasks.client import connection, remote

    connection.silence_console()
    pins: dict[str, str] = {}
    with connection.connect() as client:
        jobs = [_pin(DEFAULT_MACHINE.job(recipe, Progress()), pins) for recipe in recipes]
        runs = [
            remote.submit(client, job.recipe.model_copy(update={"source": job.source, "lora": job.lora}))
            for job in jobs
        ]
        for recipe, submitted in zip(recipes, runs, strict=True):
            with ProgressBars() as progress:
                yield Outcome.of(recipe, partial(remote.follow, client, submitted, progress))


def _pin(job: Job, pins: dict[str, str]) -> Job:
    """All jobs of one Hub source or adapter read the same commit, even if its branch moves meanwhile."""
    job.source, job.lora = _pinned(job, job.source, pins), job.lora and _pinned(job, job.lora, pins)
    return job


def _pinned(job: Job, location: str, pins: dict[str, str]) -> str:
    if (name := hub_name(location)) and name not in pins:
        with suppress(CkptflowError):  # the job will say what is wrong
            pins[name] = open_location(job.storage, location).location
    return pins.get(name or "", location)
