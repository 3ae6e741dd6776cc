"""Job files: many recipes, from defaults, a matrix and a list of jobs."""

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...containers import limits, yaml_text
from ...errors import BadInputError
from ...storage import Storage
from ...storage.local.disk import disk_errors
from ...storage.spelling import hub_name, normalise
from . import Recipe, trimmed, usual_spelling
from .globs import expanded, is_pattern
from .job_yaml import JobLoader
from .locations import comparable, short_name
from .templates import checked_keys, make_recipe, with_options

FORMAT_VERSION = 1
SECTIONS = ("format_version", "defaults", "matrix", "exclude", "jobs")
OPTIONS = tuple(Recipe.model_fields)

Fields = dict[str, Any]


def read_recipes(path: Path, storage: Storage | None = None, options: Fields | None = None) -> list[Recipe]:
    """Every job of the file, in order. One bad job refuses the whole file, before any has run.

    With a `storage` to list folders, a source or an adapter that is a pattern stands for each of its matches.
    `options` apply to every job.
    """
    recipes: dict[str, Recipe] = {}
    for where, fields in read_jobs(path, storage):
        try:
            recipe = make_recipe(with_options(fields, options or {}), _facts(trimmed(str(fields.get("source")))))
        except BadInputError as error:
            raise BadInputError(f"{where}: {error}") from None
        if recipes.setdefault(comparable(recipe.destination), recipe) != recipe:
            raise BadInputError(
                f"{where}: two different jobs would write to {recipe.destination}. "
                "Tell them apart with placeholders such as {name}, {to} and {tp}."
            )
    return list(recipes.values())


def read_jobs(path: Path, storage: Storage | None = None) -> list[tuple[str, Fields]]:
    """The fields of each job, not yet validated, with words that say where in the file it is."""
    document = _load(path)
    sections = checked_keys({"jobs": document} if isinstance(document, list) else document, SECTIONS, str(path))
    if str(version := sections.pop("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise BadInputError(f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}.")
    jobs = sections.get("jobs", [{}] if sections else []) or []
    if not isinstance(jobs, list):
        raise BadInputError(f"{path}: jobs must be a list, in which each job starts with `- `.")
    defaults = checked_keys(sections.get("defaults"), OPTIONS, f"{path}: defaults")
    matrix, exclusions = _matrix(sections, str(path)), _exclusions(sections.get("exclude"), str(path))
    found, count = [], 0
    for number, written in enumerate(jobs, 1):
        where = f"{path}, job {number}" if "jobs" in sections else str(path)
        job = checked_keys(written, (*OPTIONS, "matrix"), where)
        patterns, combinations = _split_exclude(job.pop("exclude", None))
        own = {name: value for name, value in job.items() if name in OPTIONS}
        own |= {"exclude": patterns} if patterns else {}
        axes = {name: values for name, values in matrix.items() if name not in own} | _matrix(job, where)
        axes |= _matches(defaults | own, axes, storage, where) if storage else {}
        if (count := count + math.prod(map(len, axes.values()))) > limits.JOBS.most:
            raise BadInputError(
                f"{where} goes past ckptflow's limit of {limits.JOBS.most:,} {limits.JOBS.counted}. "
                "Make the matrix smaller, or split the file."
            )
        unwanted = exclusions + _exclusions(combinations, where)
        found += [(where, fields) for fields in _combinations(defaults | own, axes, unwanted)]
    if not found:
        raise BadInputError(f"{path} holds no jobs.")
    return found


def _load(path: Path) -> Any:
    with disk_errors("read", path), open(os.path.expanduser(path), "rb") as stream:
        return yaml_text.parse(stream.read(limits.YAML.most + 1), path, JobLoader)


def _matrix(section: Fields, where: str) -> dict[str, list[Any]]:
    axes = checked_keys(section.get("matrix"), OPTIONS, f"{where}: matrix")
    for name, values in axes.items():
        if not isinstance(values, list) or not values:
            raise BadInputError(f"{where}: {name} in the matrix must be a list of values, such as [a, b].")
    return axes


def _matches(fields: Fields, axes: dict[str, list[Any]], storage: Storage, where: str) -> dict[str, list[Any]]:
    """As further axes of the matrix."""
    given = {name: axes.get(name, [fields.get(name)]) for name in ("source", "lora")}
    try:
        return {
            name: [match for value in values for match in expanded(storage, value)]
            for name, values in given.items()
            if any(map(is_pattern, values))
        }
    except BadInputError as error:
        raise BadInputError(f"{where}: {error}") from None


def _split_exclude(given: Any) -> tuple[list[str], Any]:
    """In a job, `exclude` lists patterns of files, which are text, and combinations, which are mappings."""
    listed = [given] if isinstance(given, str) and given else given
    if not isinstance(listed, list):
        return [], given
    return [item for item in listed if isinstance(item, str)], [item for item in listed if not isinstance(item, str)]


def _exclusions(given: Any, where: str) -> list[Fields]:
    listed = given or []
    if not isinstance(listed, list) or not all(item and not isinstance(item, str) for item in listed):
        raise BadInputError(
            f"{where}: exclude must be a list, such as [{{to: hf, tp: 2}}]. "
            "Patterns of files go under defaults, or in a job."
        )
    return [checked_keys(item, OPTIONS, f"{where}: exclude") for item in listed]


def _combinations(base: Fields, axes: dict[str, list[Any]], unwanted: list[Fields]) -> Iterator[Fields]:
    for values in itertools.product(*axes.values()):
        fields = base | dict(zip(axes, values, strict=True))
        if not any(all(_are_same(name, fields.get(name), value) for name, value in item.items()) for item in unwanted):
            yield fields


def _are_same(option: str, *values: Any) -> bool:
    return len({normalise(str(usual_spelling(option, value))) for value in values}) == 1


def _facts(source: str) -> dict[str, str | None]:
    repository, _, revision = (hub_name(source) or "").partition("@")
    return {"name": short_name(source), "org": repository.partition("/")[0] or None, "revision": revision or None}
