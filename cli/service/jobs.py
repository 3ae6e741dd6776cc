"""`ckptflow jobs` and `retry`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from ...errors import BadInputError
from ...pipeline.recipe import Recipe
from ...pipeline.recipe.templates import checked_keys
from ...pipeline.report.wording import counted
from ..options import DEFAULT_MACHINE, Machine
from ..recipe_options import OptionsAndPlaces, given
from ..report_file import ReportFile
from ..terminal import ProgressBars, print_json, print_rows, print_table
from . import one_run
from .outcomes import Outcome, show_outcomes

if TYPE_CHECKING:
    from ...deployments.launching.history import ListedRun


def jobs(
    run: str | None = None,
    /,
    *,
    failed: bool = False,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 50,
    json: bool = False,
    report: Path | None = None,
) -> None:
    """List runs, newest first, or show one with its cause, report and log.

    Parameters
    ----------
    run
        A run's id, the start of its id, or its name.
    failed
        List only those that failed or crashed.
    limit
        The most runs to list, or the most entries of one run's log.
    json
        Print it as one JSON object.
    report
        Write the run's report to this file, as one HTML page.
    """
    if (report and not run) or (failed and run):
        raise BadInputError("--report is for one run, and --failed for the list of all.")
    page = ReportFile(report) if report else None
    from ...deployments.launching import history
    from ...tasks.client import connection

    with connection.connect(or_embedded=True) as client:
        if not run:
            _list(history.entries(client, limit, failed=failed), json=json)
            return
        found = history.whole(client, history.find(client, run), limit)
    if page:
        page.write(one_run.page(found))
    if json:
        print_json(found)
    else:
        print_rows(f"{found.state}: {found.name}", one_run.rows(found))


def _list(entries: list["ListedRun"], *, json: bool) -> None:
    if json:
        print_json({"jobs": [entry.model_dump(mode="json") for entry in entries]})
    elif entries:
        print_table(("Run", "Created", "State", "Progress", "Watch", "Name", "Detail"), [*map(_row, entries)])
        retrying = " ckptflow retry RUN takes the options that a cause names." * any(own.cause for own in entries)
        print(f"ckptflow jobs RUN shows one with its report and log.{retrying}")
    else:
        print("No runs.")


def _row(run: "ListedRun") -> tuple[str, ...]:
    detail = run.cause or (f"{counted(len(run.warnings), 'warning')}: {run.warnings[0]}" if run.warnings else "")
    created, progress = one_run.moment(run.created), one_run.progress(run)
    return one_run.short_id(run), created, run.state, progress, run.watch or "", run.name, detail


def retry(
    *runs: str,
    failed: bool = False,
    unset: tuple[str, ...] = (),
    json: bool = False,
    machine: Machine = DEFAULT_MACHINE,
    options: Annotated[OptionsAndPlaces | None, Parameter(name="*", show=False)] = None,
) -> int:
    """Continue runs from their finished units: deployed ones on the workers, and the others here.

    Parameters
    ----------
    runs
        A run's id, the start of its id, or its name. Any option of convert but --dry-run, such as --overwrite,
        changes its recipe, and so do --source and --destination.
    failed
        Every run that failed or crashed, unless a later run has the same destination.
    unset
        Take this option, such as tp, out of the recipes.
    json
        Print the outcomes as one JSON object.
    """
    if bool(runs) == failed:
        raise BadInputError("Name the runs to retry, or pass --failed. ckptflow jobs lists them.")
    changes = given(options)
    if len(runs) != 1 and changes.keys() & {"source", "destination"}:
        raise BadInputError("--source and --destination are for one run. Name it.")
    optional = [name for name, field in Recipe.model_fields.items() if not field.is_required()]
    dropped = checked_keys(dict.fromkeys(unset), optional, "--unset")
    from ...deployments.launching import history, local
    from ...tasks.client import connection, remote

    connection.silence_console()
    with connection.connect(or_embedded=True) as client:
        found = history.failed_runs(client) if failed else [history.find(client, name) for name in runs]
        checked = []
        for run in {run.id: run for run in found}.values():
            try:
                fields = history.changed_fields(run, changes, dropped)
                checked.append((run, fields, history.recipe_to_retry(run, fields)))
            except BadInputError as error:
                if not failed:
                    raise
                ProgressBars().say(str(error))
        if "destination" in changes:
            ProgressBars().say(
                "Work for another destination is not reused. Delete its staging, .NAME.ckptflow, if any."
            )
        chosen = [(history.with_fields(client, run, fields), recipe) for run, fields, recipe in checked]
        if machine != DEFAULT_MACHINE and any(run.deployment_id for run, _ in chosen):
            ProgressBars().say("A deployed run has its worker's settings, so pass this machine's to ckptflow worker.")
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
