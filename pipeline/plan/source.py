"""Opening a source: pinning it, detecting its format, and reading its headers."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ... import formats
from ...checks import MODEL_LEVELS
from ...errors import BadInputError, UnknownShapesError
from ...formats import Reader, SourceOptions, Writer, peft
from ...formats.base import Adapted
from ...formats.carrying import selection
from ...formats.carrying.around import with_files_around
from ...formats.files import download_faults, side_files
from ...formats.tokenizers import tokenizer_swap
from ...model import Checkpoint
from ...storage import File, Folder, Storage
from ...storage.files import HUB_SCHEME
from ...storage.opening import open_location
from ...transforms.blank import blank_from_config, blank_from_headers
from ...transforms.merge.adapter import Adapter
from ...transforms.ties import settle_stored_head
from ..job import Job
from ..recipe import DTYPES, Recipe
from .given_config import read_config

NEED_A_MODEL = ("config", "model_type", "layers", "experts", "lora", "tokenizer", "vocab_multiple")


@dataclass(frozen=True)
class Source:
    """For a LoRA run or an adapter, all but `adapter` are those of the model that it is merged into."""

    folder: Folder
    format: Reader
    checkpoint: Checkpoint[Any]
    adapter: Adapter | None = None


def open_source(
    storage: Storage, location: str, config: str | None, model_type: str | None = None, **own: Any
) -> Source:
    options = source_options(config, model_type, **own)
    source = _with_side_files(_read(formats.open_checkpoint(storage, location, options), options))
    obstacle = source.checkpoint.obstacle or download_faults.missing_tokenizer(storage, source.checkpoint.side_files)
    return replace(source, checkpoint=replace(source.checkpoint, obstacle=obstacle))


def open_job_source(job: Job) -> Source:
    """The source, under names from which the target can be reached. Under --fill, its tensors are blanks."""
    recipe, location = job.recipe, job.source
    own = {name: getattr(recipe, name) for name in formats.OWN_OPTIONS}
    options = source_options(recipe.config, recipe.model_type, **own)
    options = replace(options, wants_masters=recipe.dtype == "fp32", exclude=recipe.exclude)
    if recipe.tokenizer:
        options = replace(options, tokenizer=_given_tokenizer(job.storage, recipe.tokenizer))
    if job.lora and not recipe.lora:  # an earlier attempt has pinned the adapter that was the source, and its base
        location, options = job.lora, replace(options, pinned_base=job.source)
    folder, passed_over = formats.locate(job.storage, location, options)
    if recipe.fill == "real":
        source = _as_stored(recipe, _read(folder, options))
        source = _exported(job, replace(source, checkpoint=source.format.examine(source.checkpoint, job.storage)))
    else:
        source = replace(_blank(job, folder, options), adapter=None)
    if source.adapter and not source.adapter.found and source.adapter.location != source.folder.location:
        selection.require_own_files_beside_adapter(source.adapter.folder, gives_tokenizer=bool(recipe.tokenizer))
    elif recipe.lora and job.lora and os.path.exists(os.path.expanduser(job.lora)):
        adapter = open_location(job.storage, job.lora).directory
        selection.require_own_files_beside_adapter(adapter, gives_tokenizer=bool(recipe.tokenizer))
    if options.tokenizer and "tokenizer" not in source.format.takes:
        choose_target(recipe, source.format).require_tokenizer(job.storage, options.tokenizer)
        source = replace(source, checkpoint=tokenizer_swap.swap(source.checkpoint, options.tokenizer, job.storage))
    return replace(source, checkpoint=_tidied(job, source).warn(*passed_over))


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
    chosen = formats.WRITERS[recipe.to] if recipe.to else next(implied, own)
    return chosen.as_stored if chosen.as_stored and chosen.as_stored.naming is source.naming else chosen


def _as_stored(recipe: Recipe, source: Source) -> Source:
    """A model of no known family can keep its stored keys, if the job needs to know no more than those."""
    writer, obstacle = choose_target(recipe, source.format).as_stored, source.checkpoint.obstacle
    needs_model = any(getattr(recipe, name) is not None for name in NEED_A_MODEL) or recipe.validate in MODEL_LEVELS
    needs_model = needs_model or bool(recipe.set)
    if needs_model or recipe.optimizer or not (obstacle and writer and source.format.framework == writer.framework):
        return source
    if not writer.reader.detect(source.folder):
        return source
    checkpoint = writer.reader.read(source.folder, SourceOptions()).warn(
        f"The model is not known, so its tensors and settings are kept as they are stored. {obstacle}"
    )
    return Source(source.folder, replace(writer.reader, name=source.format.name), checkpoint)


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
    _refuse_unheeded(options, reader := formats.describer(folder, options), folder)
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
    return with_base(_read_alone(folder, options), options)


def _read_alone(folder: Folder, options: SourceOptions) -> Source:
    storage = folder.storage
    try:
        found = formats.detect(folder)
        _refuse_unheeded(options, found, folder)
        checkpoint = formats.read(found, folder, options)
    except BadInputError:
        storage.distrust(folder.location)  # a header that was damaged on its way must not fail every later job too
        raise
    if checkpoint.obstacle:
        storage.distrust(folder.location)
    return Source(folder, found, checkpoint)


def with_base(source: Source, options: SourceOptions) -> Source:
    """If an adapter was read, the model that it is to be merged into."""
    if not isinstance(read := source.checkpoint, Adapted):
        return source
    adapter, given = read.adapter, options.own.get("base")
    if read.tensors:
        return replace(source, checkpoint=read.unmerged, adapter=adapter)
    if not (location := options.pinned_base or given or adapter.base):
        raise BadInputError(f"{source.folder} is an adapter that names no base to be had here. Give it with --base.")
    try:
        folder = formats.open_checkpoint(source.folder.storage, location)
        base = _read_alone(folder, SourceOptions(options.config, options.model_type, options.tokenizer))
        if isinstance(base.checkpoint, Adapted):
            raise BadInputError("That is an adapter too. Merge it first.")
    except BadInputError as error:
        whose = "--base" if given else f"The source is an adapter, and the base that it names, {adapter.base},"
        raise BadInputError(f"{whose} cannot be read. {error}{'' if given else ' Give another with --base.'}") from None
    checkpoint = base.checkpoint.warn(*(peft.other_base(adapter, given) if given else ()))
    return Source(folder, replace(base.format, written_as=source.format.written_as), checkpoint, adapter)


def _refuse_unheeded(options: SourceOptions, found: Reader, folder: Folder) -> None:
    if option := formats.unheeded(options, [found], [folder]):
        raise BadInputError(f"{option[0]} does not apply to a {found.name} source. It is for: {option[1]}.")


def source_options(config: str | None, model_type: str | None, **own: Any) -> SourceOptions:
    options = read_config(config) if config else SourceOptions()
    return replace(
        options, model_type=model_type, own={**options.own, **{name: value for name, value in own.items() if value}}
    )
