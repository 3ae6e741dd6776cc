"""One look at a watch's sources. What earlier looks found is a set of short marks, to which this one adds.

A mark is `begun:SOURCE`, `seen:VERSION`, `known:RELEASE`, `made:DESTINATION`, `for:DESTINATION:RELEASE` or
`was:PLACE:COMMIT`. Destinations that are overwritten also get `owner:DESTINATION:MODEL` and, with no revision in their
template, `put:DESTINATION:NUMBER:PLACE:IDENTITY` for each conversion. All parts but COMMIT and NUMBER are digests.
"""

import os
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ..errors import BadInputError, CkptflowError, human_size, printable
from ..pipeline.job import Job
from ..pipeline.recipe import Recipe, parse_size
from ..pipeline.recipe.locations import comparable, run_name
from ..pipeline.recipe.templates import placeholders
from ..pipeline.report.wording import counted
from ..storage import Storage
from ..storage.files import HUB_SCHEME
from ..storage.spelling import COMMIT
from .definition import Watch
from .releases import Candidate, Release, digest, find_candidates, read_release

Status = Literal["new", "waiting", "skipped", "error"]

COMMIT_ID = re.compile(COMMIT)
OTHER_FINDINGS: dict[Status, str] = {"waiting": "waiting", "skipped": "skipped", "error": "failed"}

# Starts a job under a name, unless one has been started with that key. Returns the id of its run.
Submit = Callable[[Recipe, str, str], str]


class Finding(BaseModel):
    source: str
    status: Status
    detail: str
    runs: list[str] = []


@dataclass(frozen=True)
class _Fresh:
    source: str
    candidate: Candidate
    release: Release
    jobs: list[tuple[dict[str, Any], Recipe]]  # each recipe, as a template and filled in


class _Put(NamedTuple):
    number: int
    place: str
    identity: str


class Tick:
    """`marks` grows as the tick goes on. Without `submit`, it only says what it would start.

    `busy` gives the destinations of jobs that have not ended.
    """

    def __init__(
        self,
        watch: Watch,
        marks: set[str],
        cache_dir: Path,
        submit: Submit | None = None,
        busy: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.marks = set(marks)
        self.findings: list[Finding] = []
        self._watch, self._cache_dir, self._submit, self._busy = watch, cache_dir, submit, busy
        self._models: dict[str, str] = {}  # by digest, to name the owner of a destination

    def begin(self) -> None:
        """Note the back catalogue, as far as this machine sees it. The first tick on a worker notes the rest."""
        for source in self._watch.sources:
            if not self._is_begun(source):
                with self._isolated(source):
                    if "://" in source or os.path.isdir(source):
                        self._note_back_catalogue(source)
                    else:
                        self.marks.add(_absent_here(source))
                        detail = "This machine has no such folder yet."
                        self.findings.append(Finding(source=source, status="waiting", detail=detail))

    def run(self) -> None:
        fresh: dict[str, _Fresh] = {}
        for source in self._watch.sources:
            with self._isolated(source):
                if self._is_begun(source):
                    fresh |= {item.candidate.place: item for item in self._look(source)}
                else:
                    self._note_back_catalogue(source)
        settled = self._settled(list(fresh.values()))
        last = {_slot(item, recipe): item for item in settled for _, recipe in item.jobs}
        for item in settled:
            with self._isolated(item.candidate.location):
                self._start(item, last)

    @contextmanager
    def _isolated(self, source: str) -> Iterator[None]:
        """One bad model, or one source that is down, does not stop the others."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, CkptflowError) else f"{type(error).__name__}: {error}"
            self.findings.append(Finding(source=source, status="error", detail=cause))

    def _is_begun(self, source: str) -> bool:
        if _absent_here(source) in self.marks:
            self.marks.add(f"begun:{digest(source)}")
        return self._watch.backfill or f"begun:{digest(source)}" in self.marks

    def _note_back_catalogue(self, source: str) -> None:
        """What is still being written is no part of it. On the Hub, a commit is read only once another follows it."""
        candidates, marks = self._candidates(source), {f"begun:{digest(source)}"}
        for candidate in candidates:
            if candidate.org:
                marks |= {self._seen(candidate), f"was:{digest(candidate.place)}:{candidate.version}"}
            elif not candidate.obstacle:
                with suppress(BadInputError):
                    marks |= {_known(candidate, self._read(candidate.location)), self._seen(candidate)}
        self.marks |= marks
        if count := sum(self._seen(candidate) in marks for candidate in candidates):
            detail = f"The back catalogue ({count}) is left alone. --backfill converts it."
            self.findings.append(Finding(source=source, status="skipped", detail=detail))

    def _candidates(self, source: str) -> list[Candidate]:
        """A repository or a folder that is yet to be made holds no release so far."""
        from ..storage.hub.hub_client import NoSuchRepositoryError, NoSuchRevisionError

        try:
            if "://" not in source and not os.path.isdir(source):
                raise NoSuchRepositoryError(f"There is no folder {source} yet.")
            return find_candidates(Storage(self._cache_dir), source)
        except (NoSuchRepositoryError, NoSuchRevisionError) as error:
            self.findings.append(Finding(source=source, status="waiting", detail=str(error)))
            return []

    def _look(self, source: str) -> list[_Fresh]:
        found = []
        for candidate in self._candidates(source):
            self._models[digest(_model(source, candidate))] = _model(source, candidate)
            if self._seen(candidate) not in self.marks and not self._is_own_output(candidate):
                with self._isolated(candidate.location):
                    found += [item] if (item := self._examine(source, candidate)) else []
        return found

    def _examine(self, source: str, candidate: Candidate) -> _Fresh | None:
        try:
            if candidate.obstacle:
                raise BadInputError(candidate.obstacle)
            release = self._read(candidate.location)
        except BadInputError as error:  # an upload that is under way looks just like a damaged release
            self.findings.append(Finding(source=candidate.location, status="waiting", detail=str(error)))
            return None
        cap = parse_size(self._watch.max_size) if self._watch.max_size else release.size
        jobs = self._jobs(candidate, release)
        if _known(candidate, release) in self.marks or self._was_there(candidate, release):
            jobs = [(fields, recipe) for fields, recipe in jobs if self._is_revert(candidate, release, recipe)]
        if not jobs:
            self._close(candidate, release, "skipped", "Its weights, config and tokenizer are as before.")
        elif release.size > cap:
            self._close(candidate, release, "skipped", f"Its {human_size(release.size)} exceed {human_size(cap)}.")
        else:
            return _Fresh(source, candidate, release, jobs)
        return None

    def _jobs(self, candidate: Candidate, release: Release) -> list[tuple[dict[str, Any], Recipe]]:
        """A checkpoint that is written again keeps its name, so its identity tells the new revision from the first."""

        def recipes(revision: str) -> list[Recipe]:
            facts = {"name": candidate.name, "org": candidate.org, "revision": revision}
            return self._watch.recipes_for(candidate.location, facts)

        def is_taken(recipe: Recipe) -> bool:
            destination = _spelling(recipe.destination)
            return _made(destination) in self.marks and _for(destination, candidate, release) not in self.marks

        revision = candidate.revision or release.identity
        choices = zip(
            self._watch.recipes, recipes(revision), recipes(f"{revision}-{release.identity[:8]}"), strict=True
        )
        return [(fields, own if is_taken(first) and not first.overwrite else first) for fields, first, own in choices]

    def _is_revert(self, candidate: Candidate, release: Release, recipe: Recipe) -> bool:
        """Whether the destination holds what this very place has since withdrawn."""
        put = self._last_put(recipe)
        return put.place == digest(candidate.place) and put.identity != release.identity

    def _last_put(self, recipe: Recipe) -> _Put:
        found = (rest.split(":") for rest in self._after(f"put:{digest(_spelling(recipe.destination))}:"))
        return max((_Put(int(number), place, identity) for number, place, identity in found), default=_Put(0, "", ""))

    def _after(self, prefix: str) -> list[str]:
        return [mark.removeprefix(prefix) for mark in self.marks if mark.startswith(prefix)]

    def _seen(self, candidate: Candidate) -> str:
        """Each overwrite makes the earlier versions of a place unseen, since its branch can be reset to one."""
        puts = sum(rest.split(":")[2] == digest(candidate.place) for rest in self._after("put:"))
        return f"seen:{digest(candidate.place, candidate.version, *([puts] if puts else []))}"

    def _read(self, location: str) -> Release:
        """With the first recipe's word on what the source does not say about itself."""
        recipe = Recipe.model_validate(self._watch.recipes[0] | {"source": location, "fill": "real"})
        return read_release(Job(recipe, self._cache_dir))

    def _was_there(self, candidate: Candidate, release: Release) -> bool:
        for commit in [] if self._watch.backfill else self._after(f"was:{digest(candidate.place)}:"):
            with suppress(BadInputError):  # it was unfinished, or the history has been squashed
                if self._read(candidate.at(commit)).identity == release.identity:
                    return True
        return False

    def _is_own_output(self, candidate: Candidate) -> bool:
        """A destination among the sources would otherwise be converted again and again."""
        parts = _spelling(candidate.place).split("/")
        return any(_made("/".join(parts[:length])) in self.marks for length in range(2, len(parts) + 1))

    def _settled(self, fresh: list[_Fresh]) -> list[_Fresh]:
        """The headers can be whole before the tokenizer has arrived, or while a rank still writes."""
        if not fresh or not self._watch.settle:
            return fresh
        _pause(self._watch.settle)
        steady = []
        for source in dict.fromkeys(item.source for item in fresh):
            with self._isolated(source):
                now = self._candidates(source)
                for item in (item for item in fresh if item.source == source):
                    if item.candidate in now:
                        steady.append(item)
                    else:
                        location = item.candidate.location
                        self.findings.append(Finding(source=location, status="waiting", detail="It is still changing."))
        return steady

    def _start(self, item: _Fresh, last: dict[tuple[str, str], _Fresh]) -> None:
        """Of one model's releases that would overwrite one another, only the last is converted."""
        candidate, model = item.candidate, _model(item.source, item.candidate)
        jobs = [job for job in item.jobs if not job[1].overwrite or last[_slot(item, job[1])] is item]
        if not jobs:
            self._close(candidate, item.release, "skipped", "A later release goes to the same destination.")
            return
        overwritten = [_spelling(recipe.destination) for _, recipe in jobs if recipe.overwrite]
        for destination in overwritten:
            if others := sorted(set(self._after(f"owner:{digest(destination)}:")) - {digest(model)}):
                owner = self._models.get(others[0], "another model")
                raise BadInputError(f"{destination} belongs to {owner}. Give {model} a destination of its own.")
        if overwritten and (busy := sorted(set(overwritten).intersection(map(_spelling, self._busy())))):
            detail = f"An earlier job for {busy[0]} has not ended."
            self.findings.append(Finding(source=candidate.location, status="waiting", detail=detail))
            return
        self.marks |= {f"owner:{digest(destination)}:{digest(model)}" for destination in overwritten}
        runs, puts = [], set()
        for fields, recipe in jobs:
            destination, number = _spelling(recipe.destination), self._last_put(recipe).number + 1
            self.marks |= {_made(destination), _for(destination, candidate, item.release)}
            if self._submit:
                key = digest(candidate.place, item.release.identity, fields, number)
                runs.append(self._submit(recipe, key, self._job_name(candidate, recipe)))
            if "revision" not in placeholders(fields["destination"]):
                puts.add(f"put:{digest(destination)}:{number}:{digest(candidate.place)}:{item.release.identity}")
        self.marks |= puts
        self._close(candidate, item.release, "new", f"To {', '.join(recipe.destination for _, recipe in jobs)}", runs)

    def _job_name(self, candidate: Candidate, recipe: Recipe) -> str:
        release = f"{candidate.name} {candidate.revision or ''}".strip()
        return COMMIT_ID.sub(lambda commit: commit[0][:7], f"{run_name(recipe, release)}, by watch {self._watch.name}")

    def _close(
        self,
        candidate: Candidate,
        release: Release,
        status: Literal["new", "skipped"],
        detail: str,
        runs: list[str] | None = None,
    ) -> None:
        self.marks |= {self._seen(candidate), _known(candidate, release)}
        self.findings.append(Finding(source=candidate.location, status=status, detail=detail, runs=runs or []))


def outcome(findings: list[Finding]) -> str:
    """A tick in one line, with the first reason to wait: a mistyped source must not look healthy."""
    started, counts = sum(len(found.runs) for found in findings), Counter(found.status for found in findings)
    rest = [f"{counts[status]} {word}." for status, word in OTHER_FINDINGS.items() if counts[status]]
    rest += [printable(f"Waiting for {own.source}: {own.detail}") for own in findings if own.status == "waiting"][:1]
    return " ".join([f"Started {counted(started, 'job')}." if started else "No new release.", *rest])


def _pause(seconds: float) -> None:
    time.sleep(seconds)


def _absent_here(source: str) -> str:
    """A folder that is missing has no back catalogue, but another machine may have a full one at that path."""
    return f"begun:{digest(source, socket.gethostname())}"


def _model(source: str, candidate: Candidate) -> str:
    """What the releases of one model have in common."""
    return candidate.place if candidate.org else f"{candidate.name} in {source}"


def _slot(item: _Fresh, recipe: Recipe) -> tuple[str, str]:
    return _model(item.source, item.candidate), _spelling(recipe.destination)


def _known(candidate: Candidate, release: Release) -> str:
    return f"known:{digest(candidate.place, release.identity)}"


def _made(location: str) -> str:
    return f"made:{digest(location)}"


def _for(destination: str, candidate: Candidate, release: Release) -> str:
    return f"for:{digest(destination)}:{digest(candidate.place, release.identity)}"


def _spelling(location: str) -> str:
    if location.startswith(HUB_SCHEME):
        return location.removesuffix("@main").lower()
    return comparable(location) if "://" in location else os.path.realpath(location)
