"""Finds what may be a release, on the Hub or under a folder, and tells its weights from its paperwork."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import xxhash

from ..containers import limits
from ..formats import candidates
from ..formats.files import side_files
from ..formats.megatron.directory import TRACKER
from ..formats.training import runs
from ..pipeline.job import Job
from ..pipeline.plan.source import open_job_source
from ..storage import File, Folder, Storage
from ..storage.files import HUB_SCHEME
from ..storage.folder import FILE_SUFFIXES
from .definition import is_pattern

DEEPEST = 4
STEP = re.compile(r"(iter|checkpoint|ckpt|step|global_step|epoch|v)?[-_=]?\d[\d._-]*")
ITERATION = re.compile(r"iter_(\d+)")
UNFINISHED = re.compile(r"\..*|te?mp[-_].*|.*[-_.](te?mp|partial|incomplete|unfinished)")
# Formats other than Hugging Face's say in these what their weights mean. No conversion carries them over.
SETTINGS = (
    "params.json",
    "run_config.yaml",
    "model_config.yaml",
    "hparams.yaml",
    "context/io.json",
    "context/model.yaml",
)
MODEL_CARD = re.compile(r"(^|/)readme[^/]*$|\.(md|pdf|png|jpe?g|gif|svg|webp|mp4)$", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    """A repository or a folder. `version` changes with any of its files, and costs little to learn."""

    place: str
    version: str
    name: str
    org: str | None = None
    revision: str | None = None
    obstacle: str | None = None

    @property
    def location(self) -> str:
        return self.at(self.version) if self.org else self.place

    def at(self, commit: str) -> str:
        return f"{self.place.partition('@')[0]}@{commit}"


@dataclass(frozen=True)
class Release:
    """`identity` covers what a conversion carries over, except the model card."""

    identity: str
    size: int


def digest(*parts: Any) -> str:
    """It is stored, so it must never change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def read_release(job: Job) -> Release:
    """Reads the headers of the job's source, and so raises for a release that lacks a shard, or part of one."""
    with job:
        source = open_job_source(job)
    checkpoint, folder = source.checkpoint, source.folder
    weights = checkpoint.weight_files()
    files = {folder.path_of(file): _content(file) for file in (*weights, *checkpoint.side_files.values())}
    if adapter := source.adapter:
        beside = adapter.found.side_files if adapter.found else side_files.collect(adapter.folder)[0]
        own = {span.file for tensor in adapter.tensors.values() for span in tensor.ranges()}
        files |= {f"adapter/{adapter.folder.path_of(file)}": _content(file) for file in (*own, *beside.values())}
        files["adapter"] = digest(adapter.config.model_dump())
    kept = {path: identity for path, identity in files.items() if not MODEL_CARD.search(path)}
    config_file = folder.find("config.json")
    if not source.format.name.startswith("hf"):
        kept |= {name: _content(file) for name in SETTINGS if (file := folder.find(name))}
    return Release(digest(kept, config_file and _content(config_file)), sum(file.size for file in weights))


def _content(file: File) -> str:
    """A local identity ends with the change time, which chmod, chown and a new hard link move too."""
    return file.identity.rpartition(":")[0] if file.location.startswith("/") else file.identity


def find_candidates(storage: Storage, source: str) -> list[Candidate]:
    """In natural order, so that of a training run's checkpoints the latest comes last."""
    found = _on_the_hub(storage, source) if source.startswith(HUB_SCHEME) else _under(storage, source)
    return sorted(found, key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(20), item.place))


def _on_the_hub(storage: Storage, source: str) -> Iterator[Candidate]:
    from ..storage.hub import hub_client, hub_listing  # the Hub's client is slow to import

    repository, _, branch = source.removeprefix(HUB_SCHEME).partition("@")
    org, _, pattern = repository.partition("/")
    if not is_pattern(pattern):
        commit = storage.retry(lambda: hub_client.resolve_commit(repository, branch or None))
        yield Candidate(source, commit, pattern, org, commit)
        return
    repositories = storage.retry(lambda: hub_listing.list_repositories(org), hub_listing.LISTING_SECONDS)
    for listed, commit in repositories.items():
        owner, _, name = listed.partition("/")
        if fnmatchcase(name.lower(), pattern.lower()):
            yield Candidate(HUB_SCHEME + listed, commit, name, owner, commit)


def _under(storage: Storage, source: str) -> Iterator[Candidate]:
    root, root_name = Folder(storage, source), source.rpartition("/")[2]

    def visit(folder: Folder, parts: list[str], obstacle: str | None) -> Iterator[Candidate]:
        names = sorted(name for name in folder.listing.folders if not UNFINISHED.fullmatch(name))
        iterations = {name: int(match[1]) for name in names if (match := ITERATION.fullmatch(name))}
        singles = {name: _formats(folder.only(name)) for name in folder.listing.files if _is_single(name)}
        for name in (name for name, formats in singles.items() if formats):
            model, step = _name_and_revision(root_name, parts)
            revision = "-".join(filter(None, [step, name.rpartition(".")[0]]))
            yield Candidate(f"{folder}/{name}", digest(folder.listing.files[name].identity), model, None, revision)
        is_whole = not iterations and _formats(folder).difference(*singles.values())
        if is_whole or (not iterations and runs.has_parts(folder, candidates)):
            model, step = _name_and_revision(root_name, parts)
            own = [name for name in names if runs.is_part(folder, name)]
            files = [*_files(folder), *(file for name in own if not is_whole for file in _files(folder / name))]
            yield Candidate(folder.location, digest(*files), model, None, step, obstacle)
            names = [name for name in names if STEP.fullmatch(name) and name not in own]
        latest = _latest_iteration(folder)
        for name in names if len(parts) < DEEPEST else ():
            early = latest is not None and iterations.get(name, 0) > latest
            waiting = f"{TRACKER} does not name it yet." if early else runs.unfinished(folder, name)
            yield from visit(folder / name, [*parts, name], waiting)

    return visit(root, [], None)


def _formats(folder: Folder) -> set[str]:
    return {known.name for known in candidates(folder)}


def _is_single(name: str) -> bool:
    """A file that may be a whole checkpoint. Trainers keep a second copy of their latest as `last`."""
    stem = name.rpartition(".")[0]
    return name.endswith(FILE_SUFFIXES) and not UNFINISHED.fullmatch(stem) and stem.rpartition("-")[2] != "last"


def _latest_iteration(folder: Folder) -> int | None:
    """Megatron-LM moves its tracker only when every rank has saved."""
    tracker = folder.find(TRACKER)
    text = limits.INDEX.read(folder.storage, tracker.whole).strip() if tracker else b""
    return int(text) if text.isdigit() else None


def _name_and_revision(root: str, parts: list[str]) -> tuple[str, str | None]:
    """`run/checkpoint-500` is a revision of `run`. A folder with no such step in its path is a model of its own."""
    step = next((at for at, part in enumerate(parts) if STEP.fullmatch(part)), len(parts))
    return "-".join(parts[:step]) or root, "-".join(parts[step:]) or None


def _files(folder: Folder, depth: int = 0) -> Iterator[tuple[str, str]]:
    yield from ((file.location, file.identity) for _, file in sorted(folder.listing.files.items()))
    for name in sorted(folder.listing.folders) if depth < DEEPEST else ():
        if not name.startswith(".") and not STEP.fullmatch(name):
            yield from _files(folder / name, depth + 1)
