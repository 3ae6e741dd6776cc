"""Opening a source: pinning it, detecting its format, and reading its headers."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ... import formats
from ...errors import BadInputError, UnknownShapesError
from ...formats import Reader, SourceOptions, Writer
from ...formats.carrying import selection
from ...formats.carrying.around import with_files_around
from ...formats.files import download_faults, side_files
from ...formats.tokenizers import tokenizer_swap
from ...model import Checkpoint
from ...storage import File, Folder, Storage
from ...storage.files import HUB_SCHEME
from ...storage.opening import open_location
from ...transforms.blank import blank_from_config, blank_from_headers
from ...transforms.ties import settle_stored_head
from ..job import Job
from ..recipe import DTYPES, Recipe
from .given_config import read_config


@dataclass(frozen=True)
class Source:
    folder: Folder
    format: Reader
    checkpoint: Checkpoint[Any]


def open_source(
    storage: Storage, location: str, config: str | None, model_type: str | None = None, **own: Any
) -> Source:
    options = source_options(config, model_type, **own)
    source = _read(formats.open_checkpoint(storage, location), options)
    source = _with_side_files(source)
    obstacle = source.checkpoint.obstacle or download_faults.missing_tokenizer(storage, source.checkpoint.side_files)
    return replace(source, checkpoint=replace(source.checkpoint, obstacle=obstacle))


def open_job_source(job: Job) -> Source:
    """The source, under names from which the target can be reached. Under --fill, its tensors are blanks."""
    recipe = job.recipe
    own = {name: getattr(recipe, name) for name in formats.OWN_OPTIONS}
    options = source_options(recipe.config, recipe.model_type, **own)
    if recipe.tokenizer:
        options = replace(options, tokenizer=_given_tokenizer(job.storage, recipe.tokenizer))
    if job.lora and os.path.exists(os.path.expanduser(job.lora)):
        adapter = open_location(job.storage, job.lora).directory
        selection.require_own_files_beside_adapter(adapter, gives_tokenizer=bool(recipe.tokenizer))
    folder = formats.open_checkpoint(job.storage, job.source)
    if recipe.fill == "real":
        source = _read(folder, options)
        source = _exported(job, replace(source, checkpoint=source.format.examine(source.checkpoint, job.storage)))
    else:
        source = _blank(job, folder, options)
    if options.tokenizer and "tokenizer" not in source.format.takes:
        choose_target(recipe, source.format).require_tokenizer(job.storage, options.tokenizer)
        source = replace(source, checkpoint=tokenizer_swap.swap(source.checkpoint, options.tokenizer, job.storage))
    return replace(source, checkpoint=_tidied(job, source))


def _given_tokenizer(storage: Storage, location: str) -> dict[str, File]:
    """A link is followed wherever it leads only if the user has named that very file."""
    files = tokenizer_swap.collect(storage, location)
    if local := [file for file in files.values() if file.is_local]:
        folder = open_location(storage, location)
        found = (file for file in local if file.location != folder.location)
        selection.require_own_files(folder.directory, found, "--tokenizer")
    return files


def _wishes(job: Job, checkpoint: Checkpoint) -> selection.Wishes:
    recipe, lora = job.recipe, None
    if job.lora and any(item.rule == side_files.Reason.ADAPTER for item in checkpoint.dropped):
        with suppress(BadInputError):  # opening the adapter says what is wrong
            lora = open_location(job.storage, job.lora).directory.location
    return selection.Wishes(
        recipe.include,
        recipe.exclude,
        lora,
        is_filled=recipe.fill != "real",
        is_cut=recipe.layers is not None or recipe.experts is not None,
        gives_tokenizer=bool(recipe.tokenizer),
        gives_config=bool(recipe.config),
    )


def _with_side_files(source: Source, job: Job | None = None) -> Source:
    found = with_files_around(source.checkpoint, source.format, source.folder)
    chosen = selection.choose(found, source.folder, _wishes(job, found) if job else selection.Wishes())
    source.format.require_files(chosen, found)
    return replace(source, checkpoint=chosen)


def _tidied(job: Job, source: Source) -> Checkpoint:
    """What takes a look at the content of files, and matters only to a job."""
    checkpoint = source.checkpoint
    if pointer := download_faults.missing_tokenizer(job.storage, checkpoint.side_files):
        raise BadInputError(pointer)
    stays = choose_target(job.recipe, source.format).for_transformers
    checkpoint = settle_stored_head(checkpoint, job.storage, may_keep_both=stays)
    return side_files.as_plain_text(checkpoint, source.folder)


def choose_target(recipe: Recipe, source: Reader) -> Writer:
    own = formats.WRITERS[source.written_as or source.name]
    suffix = "" if recipe.destination.startswith(HUB_SCHEME) else os.path.splitext(recipe.destination)[1]
    implied = (each for each in formats.WRITERS.values() if each.implied_by == suffix != own.may_have)
    return formats.WRITERS[recipe.to] if recipe.to else next(implied, own)


def _exported(job: Job, source: Source) -> Source:
    """With the side files that the job carries, and under names from which the target can be reached."""
    if (source := _with_side_files(source, job)).checkpoint.obstacle:
        raise BadInputError(source.checkpoint.obstacle)
    if choose_target(job.recipe, source.format).framework == source.format.framework:
        return source
    return replace(source, checkpoint=source.format.export(source.checkpoint))


def _blank(job: Job, folder: Folder, options: SourceOptions) -> Source:
    """The weight files are opened only if the config does not give the shapes."""
    dtype = DTYPES[job.recipe.dtype] if job.recipe.dtype else None
    _refuse_unheeded(options, reader := formats.describer(folder, options))
    if not (described := reader.describe(folder, options)):
        source = _exported(job, _read(folder, options))
        blank = blank_from_config if source.checkpoint.model or source.checkpoint.naming.rules else blank_from_headers
        return replace(source, checkpoint=blank(source.checkpoint, dtype))
    try:
        return _exported(job, Source(folder, reader, blank_from_config(described, dtype)))
    except UnknownShapesError:
        with suppress(BadInputError):
            source = _exported(job, _read(folder, options))
            return replace(source, checkpoint=blank_from_headers(source.checkpoint, dtype))
        raise


def _read(folder: Folder, options: SourceOptions) -> Source:
    storage = folder.storage
    try:
        found = formats.detect(folder)
        _refuse_unheeded(options, found)
        checkpoint = formats.read(found, folder, options)
    except BadInputError:
        storage.distrust(folder.location)  # a header that was damaged on its way must not fail every later job too
        raise
    if checkpoint.obstacle:
        storage.distrust(folder.location)
    return Source(folder, found, checkpoint)


def _refuse_unheeded(options: SourceOptions, found: Reader) -> None:
    if option := formats.unheeded(options, [found]):
        raise BadInputError(f"{option[0]} does not apply to a {found.name} source. It is for: {option[1]}.")


def source_options(config: str | None, model_type: str | None, **own: Any) -> SourceOptions:
    options = read_config(config) if config else SourceOptions()
    return replace(
        options, model_type=model_type, own={**options.own, **{name: value for name, value in own.items() if value}}
    )
