"""`ckptflow convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..errors import human_size, some
from ..pipeline import direct as direct_run
from ..pipeline.job import Job, find_cache_dir
from ..pipeline.recipe import Recipe
from ..pipeline.result import Result
from .terminal import ProgressBars, human_count, print_rows


def convert(
    recipe: Annotated[Recipe, Parameter(name="*")],
    *,
    direct: bool = False,
    json: bool = False,
    cache_dir: Path | None = None,
) -> None:
    """Make a checked checkpoint from another one.

    Parameters
    ----------
    direct
        Run the steps in this process, without Prefect.
    json
        Print the result as one JSON object.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    with ProgressBars() as progress:
        job = Job(recipe, find_cache_dir(cache_dir), progress)
        if direct or recipe.dry_run:
            result = direct_run.run(job)
        else:
            from ..flows import local  # Prefect takes seconds to import

            local.silence_console()
            result = local.run(job)
    if json:
        print(result.model_dump_json(indent=2))
    else:
        print_rows(_headline(result), _summary(result))


def _headline(result: Result) -> str:
    if result.up_to_date:
        return (
            f"{result.destination} is up to date: no weights were {'written' if result.bytes_downloaded else 'moved'}."
        )
    if result.dry_run:
        return f"Dry run: nothing was written. The job would make {result.destination}."
    return f"Made {result.destination} in {result.seconds:.1f} s."


def _summary(result: Result) -> list[tuple[str, str]]:
    layout = f", TP {result.tp}, PP {result.pp}" if result.format.startswith("megatron") else ""
    layers = f"{result.layers} layers, " if result.layers else ""
    rows = [
        ("Source", result.source),
        ("Format", result.format + layout),
        ("Model", f"{layers}{human_count(result.parameters)} parameters, {result.dtype}"),
    ]
    reused = f"reused {human_size(result.bytes_reused)} ({result.files_reused} whole files)"
    if result.dry_run:
        todo = f"download {human_size(result.bytes_to_download)}, write {human_size(result.bytes_to_write)}"
        rows.append(("Would", f"{todo}, keep {human_size(result.bytes_reused)}"))
        rows += [("File", f"{name}  {human_size(size)}") for name, size in result.files.items()]
    else:
        written = f"wrote {human_size(result.bytes_written)} ({result.files_written} files)"
        rows.append(("Work", f"downloaded {human_size(result.bytes_downloaded)}, {written}, {reused}"))
        rows += [("Checked", f"{check.name}: {check.detail}") for check in result.report.checks]
        rows += [("Limit", text) for text in result.report.not_checked]
    rows += [("Dropped", f"{rule}: {some(names, limit=2)}") for rule, names in result.report.dropped.items()]
    rows += [("Warning", text) for text in result.report.warnings]
    return [*rows, ("Load in", result.how_to_load)]
