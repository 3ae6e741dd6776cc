"""What the cache folder holds, and pruning it. Both are safe while jobs run: a job fetches again what it loses."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..errors import DestinationBusyError
from ..storage.cache.download_cache import LABEL, RANGES
from ..storage.local.disk import disk_errors
from .destination import CACHED_STAGING
from .scratch import remove_abandoned
from .staging import DiskStaging
from .staging.base import SUFFIX

DAY = 86_400


class CacheItem(BaseModel):
    """A source's downloads, or the staging of an unfinished upload to the Hub."""

    kind: Literal["download", "unfinished"]
    name: str
    bytes: int
    last_used: datetime


class CacheState(BaseModel):
    cache_dir: str
    bytes: int
    items: list[CacheItem]
    removed: list[CacheItem] = []


def show(cache_dir: Path) -> CacheState:
    items = [item for item, _ in _items(cache_dir)]
    return CacheState(cache_dir=str(cache_dir), bytes=sum(item.bytes for item in items), items=items)


def prune(cache_dir: Path, *, older_than_days: float | None, max_size: int | None, unfinished: bool) -> CacheState:
    """Remove what is older, and then the least recently used until the rest fits. With neither limit, everything."""
    remove_abandoned(cache_dir)
    found, removed = _items(cache_dir), []
    total = sum(item.bytes for item, _ in found)
    for item, folders in found:
        is_old = older_than_days is not None and item.last_used.timestamp() < time.time() - older_than_days * DAY
        is_due = is_old or (total > max_size if max_size is not None else older_than_days is None)
        if is_due and (item.kind == "download" or unfinished) and _remove(item, folders):
            removed.append(item)
            total -= item.bytes
    return show(cache_dir).model_copy(update={"removed": removed})


def _remove(item: CacheItem, folders: list[Path]) -> bool:
    for folder in folders:
        if item.kind == "download":
            shutil.rmtree(folder, ignore_errors=True)
            continue
        staging = DiskStaging(folder, item.name)
        with suppress(DestinationBusyError):
            staging.lock()
            staging.close(keep_finished_units=False)
    return not any(folder.exists() for folder in folders)


def _items(cache_dir: Path) -> list[tuple[CacheItem, list[Path]]]:
    """The least recently used first."""
    groups: dict[tuple[Literal["download", "unfinished"], str], list[Path]] = {}
    with disk_errors("read the cache", cache_dir):
        for folder in (cache_dir / RANGES).glob("*"):
            groups.setdefault(("download", _source_of(folder)), []).append(folder)
        for folder in (cache_dir / CACHED_STAGING).glob(f"*{SUFFIX}"):
            groups["unfinished", folder.name.removesuffix(SUFFIX)] = [folder]
    items = []
    for (kind, name), folders in groups.items():
        found = [status for folder in folders for status in _statuses(folder)]
        last_used = datetime.fromtimestamp(max((status.st_mtime for status in found), default=0), UTC)
        size = sum(status.st_size for status in found)
        items.append((CacheItem(kind=kind, name=name, bytes=size, last_used=last_used), folders))
    return sorted(items, key=lambda pair: pair[0].last_used)


def _source_of(folder: Path) -> str:
    try:
        location = (folder / LABEL).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return "unnamed"
    return location.partition("@")[0] if location.startswith("hf://") else location.rpartition("/")[0]


def _statuses(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                yield os.lstat(os.path.join(parent, name))
