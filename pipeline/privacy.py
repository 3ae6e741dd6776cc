"""What goes to the Hub names a private place, such as a path, a bucket or a private repository, by its hash alone."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..storage.folder import HUB_SCHEME, S3_SCHEME
from .job import Job
from .locations import FIELDS, absolute_location
from .planning import Draft
from .record import Record, RecordedSource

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
        adapter = [draft.adapter.location] if draft.adapter else []
        places = [self._source, str(draft.source.folder.directory), *adapter, *self._options.values()]
        places += [str(job.storage.cache_dir), *filter(None, [job.trust.native_python])]
        self._private = [*filter(self.is_private, places)]

    def is_private(self, location: str) -> bool:
        return not (location.startswith(HUB_SCHEME) and self._is_public(repository_of(location)))

    def without_places(self, text: str, others: Iterable[str] = ()) -> str:
        """The job's own private places, and `others`, become hashes. A file in one keeps the rest of its path."""
        spellings = {place: place for place in (*self._private, *others)}
        for place in self._private:
            if place.startswith(HUB_SCHEME):
                spellings.setdefault(repository_of(place), place)
            elif not place.startswith(S3_SCHEME):
                spellings.setdefault(os.path.realpath(place), place)
        known = "|".join(map(re.escape, sorted(spellings.keys() - {"/"}, key=len, reverse=True)))
        return re.sub(rf"(?<![\w-])({known})(?![\w-])", lambda match: hashed(spellings[match[0]]), text)

    def published(self, record: Record) -> Record:
        recipe = dict(record.recipe)
        recipe |= {name: hashed(place) for name, place in self._options.items() if self.is_private(place)}
        report = record.report.model_dump(mode="json")
        if self.is_private(self._source):
            recipe |= {name: hashed(recipe[name]) for name in FILE_OPTIONS if recipe.get(name)}
            report["dropped"] = {rule: self._counting_files(names) for rule, names in report["dropped"].items()}
        return record.model_copy(
            update={
                "source": self._named(record.source),
                "adapter": record.adapter and self._named(record.adapter),
                "recipe": recipe,
                "report": record.report.model_validate(self._scrubbed(report)),
            }
        )

    def _named(self, source: RecordedSource) -> RecordedSource:
        if not self.is_private(source.location):
            return source
        return RecordedSource(location=hashed(source.location), revision=None, format=source.format)

    def _counting_files(self, names: list[str]) -> list[str]:
        """What stayed behind is not named either."""
        listings = self._job.storage.listings.values()
        files = {name for listing in listings for name in (*listing.files, *listing.folders, *listing.unreadable)}
        tensors = [name for name in names if name.rstrip("/").rpartition("/")[2] not in files]
        count = len(names) - len(tensors)
        return [*tensors, f"{count} of the source's files and folders"] if count else tensors

    def _scrubbed(self, value: Any) -> Any:
        """A checkpoint can name further paths, such as that of its tokenizer, and a report can quote them."""
        if isinstance(value, dict):
            return {self._scrubbed(key): self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, str):
            return ANY_PLACE.sub(lambda match: hashed(match[0]), self.without_places(value))
        return value
