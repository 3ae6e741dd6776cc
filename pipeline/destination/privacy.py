"""What goes to the Hub names a private place, such as a path, a bucket or a private repository, by its hash alone."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

from ...storage.files import HUB_SCHEME, S3_SCHEME
from ..job import Job
from ..plan.transforms import Draft
from ..recipe.locations import FIELDS, absolute_location
from ..record import Record, RecordedSource

FILE_OPTIONS = ("checkpoint_name", "include", "exclude")
ANY_PLACE = re.compile(r"(?<![\w.:/<)\]}*-])(s3://|~?/(?=\w))[^\s'\"`,;)]*[^\s'\"`,;).:]")
PATH = re.compile(r"(s3://|~?/|\.\.?/).*")


def hashed(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return f"sha256:{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()}"


def repository_of(location: str) -> str:
    return "/".join(location.removeprefix(HUB_SCHEME).partition("@")[0].split("/")[:2])


class Privacy:
    """`is_public` is asked about Hub repositories."""

    def __init__(self, job: Job, draft: Draft, is_public: Callable[[str], bool]) -> None:
        self._job, self._is_public = job, is_public
        self._source = draft.source.folder.location
        self._options = {
            name: absolute_location(name, given, os.getcwd()) for name in FIELDS if (given := getattr(job.recipe, name))
        }
        named = (draft.adapter.location, draft.adapter.base or "") if draft.adapter else ()
        adapter = [place for place in named if "/" in place]
        places = [self._source, str(draft.source.folder.directory), *adapter, *self._options.values()]
        places += [str(job.storage.cache_dir), *filter(None, [job.trust.native_python])]
        self._private = [*filter(self.is_private, places)]

    def is_private(self, location: str) -> bool:
        return not (location.startswith(HUB_SCHEME) and self._is_public(repository_of(location)))

    def hider(self, others: Iterable[str]) -> Callable[[str], str]:
        """What turns the job's own private places in a text, and `others`, into hashes."""
        spellings = {place: place for place in (*self._private, *others)}
        for place in self._private:
            if place.startswith(HUB_SCHEME):
                spellings.setdefault(repository_of(place), place)
            elif not place.startswith(S3_SCHEME):
                spellings.setdefault(os.path.realpath(place), place)
        known = "|".join(map(re.escape, sorted(spellings.keys() - {"/"}, key=len, reverse=True)))
        return partial(re.compile(rf"(?<![\w-])({known})(?![\w-])").sub, lambda match: hashed(spellings[match[0]]))

    def published(self, record: Record) -> Record:
        recipe = record.recipe | {
            name: hashed(place) for name, place in self._options.items() if self.is_private(place)
        }
        report, names = record.report, list[str]()
        if self.is_private(self._source):  # then the files that stayed behind are not named either
            chosen = {option: value for option in FILE_OPTIONS if (value := recipe.get(option))}
            recipe |= {option: hashed(value) for option, value in chosen.items()}
            left = self._files_among(chain(*report.dropped.values()))
            names = [*left, *chain(*([value] if isinstance(value, str) else value for value in chosen.values()))]
            dropped = {rule: _counting(left, listed) for rule, listed in report.dropped.items()}
            report = report.model_copy(update={"dropped": dropped})
        hide = self.hider(name for name in names if not name.isalpha())  # a plain word may be the sentence's own
        return record.model_copy(
            update={
                "source": self._named(record.source),
                "adapter": record.adapter and self._named(record.adapter),
                "recipe": recipe,
                "report": report.model_validate(_scrubbed(report.model_dump(mode="json"), hide)),
            }
        )

    def _named(self, source: RecordedSource) -> RecordedSource:
        if not self.is_private(source.location):
            return source
        return RecordedSource(location=hashed(source.location), revision=None, format=source.format)

    def _files_among(self, names: Iterable[str]) -> set[str]:
        listings = self._job.storage.listings.values()
        files = {name for listing in listings for name in (*listing.files, *listing.folders, *listing.unreadable)}
        return {name for name in names if name.rstrip("/").rpartition("/")[2] in files}


def _counting(files: set[str], names: list[str]) -> list[str]:
    tensors = [name for name in names if name not in files]
    count = len(names) - len(tensors)
    return [*tensors, f"{count} of the source's files and folders"] if count else tensors


def _scrubbed(value: Any, hide: Callable[[str], str]) -> Any:
    """A checkpoint can name further paths, such as that of its tokenizer, and a report can quote them."""
    if isinstance(value, dict):
        return {key: _scrubbed(item, hide) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, hide) for item in value]
    return ANY_PLACE.sub(lambda match: hashed(match[0]), hide(value)) if isinstance(value, str) else value
