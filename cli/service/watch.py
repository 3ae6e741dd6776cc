"""`ckptflow watch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter, validators
from pydantic import BaseModel, create_model

from ...errors import BadInputError, printable
from ...pipeline.recipe import Recipe
from ..options import size_given
from ..terminal import print_json, print_table

if TYPE_CHECKING:
    from ...watch.tick import Finding

    Options = BaseModel
else:
    _LEFT_OUT = ("source", "destination", "dry_run")
    Options = create_model(
        "RecipeOptions",
        __config__={"defer_build": True},
        **{name: (field.annotation, field) for name, field in Recipe.model_fields.items() if name not in _LEFT_OUT},
    )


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
    options: Annotated[Options | None, Parameter(name="*", group="Recipe")] = None,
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

    given = options.model_dump(exclude_unset=True) if options else {}
    given |= {"destination": destination} if destination else {}
    templates = [fields | given for _, fields in read_jobs(recipes)] if recipes else [given]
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
    """List the watches.

    Parameters
    ----------
    json
        Print the list as one JSON object.
    """
    from ...deployments import watches
    from ...tasks.client.connection import connect

    found: list[dict[str, Any]] = []
    with connect() as client:
        for stored in watches.watch_deployments(client):
            active = [item.schedule for item in stored.schedules if item.active and not stored.paused]
            cron = ", ".join(str(getattr(schedule, "cron", schedule)) for schedule in active) or None
            found.append(watches.watch_of(stored).model_dump(exclude={"format_version"}) | {"cron": cron})
    if json:
        print_json({"watches": found})
    elif found:
        print_table(("Watch", "Schedule", "Cap", "Sources", "Destinations"), [_row(watch) for watch in found])
    else:
        print("No watches.")


def _row(watch: dict[str, Any]) -> tuple[str, ...]:
    destinations = " ".join(dict.fromkeys(recipe["destination"] for recipe in watch["recipes"]))
    return watch["name"], watch["cron"] or "paused", watch["max_size"] or "", " ".join(watch["sources"]), destinations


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
