"""`ckptflow jobs` and `retry`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from ...errors import BadInputError
from ...hazards import HazardName
from ..options import DEFAULT_MACHINE, Machine
from ..terminal import ProgressBars, print_json, print_table
from .outcomes import Outcome, show_outcomes

if TYPE_CHECKING:
    from ...deployments.launching.history import ListedRun


def jobs(
    *,
    failed: bool = False,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 50,
    json: bool = False,
) -> None:
    """List runs, newest first, with their progress and the cause of each failure.

    Parameters
    ----------
    failed
        Only those that failed or crashed.
    limit
        The most runs to list.
    json
        Print the list as one JSON object.
    """
    from ...deployments.launching import history
    from ...tasks.client import connection

    with connection.connect(or_embedded=True) as client:
        entries = history.entries(client, limit, failed=failed)
    if json:
        print_json({"jobs": [entry.model_dump(mode="json") for entry in entries]})
    elif entries:
        print_table(("Run", "Created", "State", "Progress", "Name", "Cause"), [_row(entry) for entry in entries])
    else:
        print("No runs.")


def _row(entry: "ListedRun") -> tuple[str, ...]:
    created = f"{entry.created.astimezone():%Y-%m-%d %H:%M}" if entry.created else ""
    progress = "" if entry.progress is None else f"{entry.phase or ''} {int(entry.progress)}%".strip()
    return str(entry.id)[:8], created, entry.state, progress, entry.name, entry.cause or ""


def retry(
    *runs: str,
    failed: bool = False,
    allow: tuple[HazardName, ...] = (),
    json: bool = False,
    machine: Machine = DEFAULT_MACHINE,
) -> int:
    """Continue runs from their finished units: deployed ones on the workers, and the others here.

    Parameters
    ----------
    runs
        A run's id, the start of its id, or its name.
    failed
        Every run that failed or crashed, unless a later run has the same destination.
    allow
        Add this hazard, which a refusal has named, to those that the runs allow.
    json
        Print the outcomes as one JSON object.
    """
    if bool(runs) == failed:
        raise BadInputError("Name the runs to retry, or pass --failed. ckptflow jobs lists them.")
    from ...deployments.launching import history, local
    from ...tasks.client import connection, remote

    connection.silence_console()
    with connection.connect(or_embedded=True) as client:
        found = history.failed_runs(client) if failed else [history.find(client, name) for name in runs]
        chosen = []
        for run in {run.id: run for run in found}.values():
            try:
                chosen.append((run, history.recipe_to_retry(run)))
            except BadInputError as error:
                if not failed:
                    raise
                ProgressBars().say(str(error))
        chosen = [(run, history.allowing(client, run, recipe, allow)) for run, recipe in chosen]
        for run, _ in chosen:
            if run.deployment_id:
                history.reschedule(client, run)
        outcomes = []
        for run, recipe in sorted(chosen, key=lambda item: bool(item[0].deployment_id)):
            with ProgressBars() as progress:
                if run.deployment_id:
                    outcomes.append(Outcome.of(recipe, partial(remote.follow, client, run, progress)))
                else:
                    progress.say(f"Running {run.name} again, here.")
                    outcomes.append(Outcome.of(recipe, partial(local.run, machine.job(recipe, progress), run)))
    if not outcomes and not json:
        print("No run needs a retry.")
        return 0
    return show_outcomes(outcomes, json=json)
