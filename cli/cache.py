"""`ckptflow cache`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from ..errors import human_size
from ..pipeline import cache_upkeep
from ..pipeline.job import find_cache_dir
from .options import size_given
from .terminal import print_json, print_rows

cache = App(name="cache", help="Show or prune the download cache.")


@cache.default
def show(*, json: bool = False, cache_dir: Path | None = None) -> None:
    """Show what the download cache holds.

    Parameters
    ----------
    json
        Print it as one JSON object.
    cache_dir
        Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    _print(cache_upkeep.show(find_cache_dir(cache_dir)), json)


@cache.command
def prune(
    *,
    older_than: Annotated[float | None, Parameter(validator=validators.Number(gte=0))] = None,
    max_size: str | None = None,
    unfinished: bool = False,
    json: bool = False,
    cache_dir: Path | None = None,
) -> None:
    """Remove downloads: all of them, unless a limit is given.

    Parameters
    ----------
    older_than
        Remove what was not used for this many days.
    max_size
        Remove the least recently used until the cache is no larger, such as 200GB.
    unfinished
        Also remove the staging of uploads to the Hub that no job is working on.
    json
        Print what was removed and what is left as one JSON object.
    cache_dir
        Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    folder, size = find_cache_dir(cache_dir), size_given("--max-size", max_size)
    _print(cache_upkeep.prune(folder, older_than_days=older_than, max_size=size, unfinished=unfinished), json)


def _print(state: cache_upkeep.CacheState, json: bool) -> None:
    if json:
        print_json(state)
        return
    labelled = [*(("Removed", item) for item in state.removed), *((item.kind.title(), item) for item in state.items)]
    rows = [(label, f"{human_size(item.bytes):>8}  {item.last_used:%Y-%m-%d}  {item.name}") for label, item in labelled]
    print_rows(f"{state.cache_dir} holds {human_size(state.bytes)}.", rows)
