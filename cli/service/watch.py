"""`ckptflow watch`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter, validators

from ...errors import BadInputError, printable
from ...pipeline.report.presentation import Rows
from ..options import size_given
from ..recipe_options import Options, as_flags, given
from ..terminal import print_json, print_rows, print_table
from .one_run import moment, short_id

if TYPE_CHECKING:
    from ...deployments.launching.history import ListedRun
    from ...watch.tick import Finding

MOST_FAILURES = 3


def add(
    name: str,
    /,
    *sources: str,
    destination: str | None = None,
    recipes: Path | None = None,
    cron: str = "0 * * * *",
    timezone: str = "UTC",
    max_size: str | None = None,
    backfill: bool = False,
    settle: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 5,
    options: Annotated[Options | None, Parameter(name="*")] = None,
) -> None:
    """Add a watch, or replace the one of that name.

    Parameters
    ----------
    name
        Lower-case letters, digits, - and _.
    sources
        hf://org/name, 'hf://org/pattern*', hf://org, s3://bucket/prefix, or a training run's folder.
    destination
        A template such as s3://models/{name}/{revision}/tp{tp}.
    recipes
        A job file without sources, for several recipes. Options given here apply to all of them.
    cron
        When to look.
    timezone
        The time zone of --cron, such as Europe/Paris.
    max_size
        Skip releases whose weights are larger, such as 200GB.
    backfill
        Also convert what is there already.
    settle
        Seconds for which a new release must stay unchanged.
    """
    from ...pipeline.recipe.job_files import read_jobs
    from ...watch.definition import make_watch

    common = given(options) | ({"destination": destination} if destination else {})
    templates = [fields | common for _, fields in read_jobs(recipes)] if recipes else [common]
    if not all("destination" in fields for fields in templates):
        raise BadInputError("Say where each release goes: --destination 's3://models/{name}/{revision}'.")
    size_given("--max-size", max_size)
    watch = make_watch(name, list(sources), templates, max_size=max_size, backfill=backfill, settle=settle)
    from ...deployments import watches
    from ...tasks.client.connection import connect

    with connect() as client:
        findings = watches.add(client, watch, cron, timezone)
    print(printable(f"{name} watches {', '.join(watch.sources)} at '{cron}' ({timezone})."))
    for finding in findings:
        later = " The first tick that can read it takes what it holds as the back catalogue."
        print(printable(f"{finding.source}: {finding.detail}{later if finding.status == 'error' else ''}"))


def list_watches(*, json: bool = False) -> None:
    """List the watches, each with its recipes, its last tick and its failed jobs.

    Parameters
    ----------
    json
        Print the list as one JSON object.
    """
    from ...deployments import watches
    from ...deployments.launching import history
    from ...tasks.client.connection import connect

    found: list[dict[str, Any]] = []
    with connect() as client:
        failures = [history.ListedRun.of(run) for run in reversed(history.failed_runs(client))]
        for stored in watches.watch_deployments(client):
            active = [item.schedule for item in stored.schedules if item.active and not stored.paused]
            cron = ", ".join(str(getattr(schedule, "cron", schedule)) for schedule in active) or None
            state = run.state if (run := watches.last_tick(client, stored)) else None
            tick = state and {"time": state.timestamp.isoformat(), "state": state.name, "message": state.message}
            failed = [run.model_dump(mode="json") for run in failures if run.watch == stored.name]
            definition = watches.watch_of(stored).model_dump(exclude={"format_version"})
            found.append(definition | {"cron": cron, "last_tick": tick, "failed": failed})
    if json:
        print_json({"watches": found})
    elif not found:
        print("No watches.")
    for watch in () if json else found:
        schedule = f"looks at '{watch['cron']}'" if watch["cron"] else "is paused"
        print_rows(
            f"{watch['name']} {schedule}.", _rows(watch, [run for run in failures if run.watch == watch["name"]])
        )


def _rows(watch: dict[str, Any], failures: list["ListedRun"]) -> Rows:
    rows = [("Source", source) for source in watch["sources"]]
    rows += [("Recipe", f"{fields.get('destination')} {as_flags(fields)}".strip()) for fields in watch["recipes"]]
    rows += [("Cap", watch["max_size"])] if watch["max_size"] else []
    if tick := watch["last_tick"]:
        when = moment(datetime.fromisoformat(tick["time"]))
        rows.append(("Last tick", f"{when}, {tick['state']}. {tick['message'] or ''}".strip()))
    else:
        rows.append(("Last tick", "none on its schedule yet"))
    rows += [("Failed", f"{short_id(run)} {run.name}: {run.cause}") for run in failures[:MOST_FAILURES]]
    more = f"And {len(failures[MOST_FAILURES:])} more, in ckptflow jobs --failed. " * bool(failures[MOST_FAILURES:])
    return rows + [("Failed", f"{more}ckptflow retry RUN takes the options that a cause names.")] * bool(failures)


def remove(name: str, /) -> None:
    """Remove a watch, and forget what it has seen. Its outputs and its jobs stay."""
    from ...deployments import watches
    from ...tasks.client.connection import connect

    with connect() as client:
        watches.remove(client, name)
    print(f"Removed {name}.")


def check(*names: str, dry_run: bool = False, json: bool = False) -> int:
    """Look for new releases now, from this machine, and hand their jobs to the workers.

    Parameters
    ----------
    names
        The watches. Default: all.
    dry_run
        Only say what would be started.
    json
        Print the findings as one JSON object.
    """
    from ...deployments import watches
    from ...flows.watch import tick
    from ...tasks.client.connection import connect

    findings: list[tuple[str, Finding]] = []
    with connect() as client:
        for stored in [watches.find(client, name) for name in names] or watches.watch_deployments(client):
            findings += [(stored.name, found) for found in tick(client, watches.watch_of(stored), dry_run=dry_run)]
    if json:
        print_json({"findings": [{"watch": name, **dict(found)} for name, found in findings]})
    elif findings:
        rows = [(name, found.status, found.source, found.detail) for name, found in findings]
        print_table(("Watch", "Status", "Source", "Detail"), rows)
    else:
        print("Nothing new.")
    return BadInputError.exit_code if any(found.status == "error" for _, found in findings) else 0


app = App(name="watch", help="Convert new releases on a schedule.")
app.command(add)
app.command(list_watches, name="list")
app.command(remove)
app.command(check)
