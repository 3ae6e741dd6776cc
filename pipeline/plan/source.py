"""Opening a source: pinning it, detecting its format, and reading its headers."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from ... import formats
from ...errors import BadInputError, UnknownShapesError, some
from ...formats import Format, SourceOptions, hf, megatron, meta, nemo1
from ...formats.base import FusedOrder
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

PARTICULAR_OPTIONS = {
    "params": "A params.json as --config",
    "hparams": "A YAML file as --config",
    "checkpoint_name": "--checkpoint-name",
    "megatron_legacy": "--megatron-legacy",
    "old_rotary_layout": "--old-rotary-layout",
    "fused_order": "--fused-order",
}


@dataclass(frozen=True)
class Source:
    folder: Folder
    format: Format
    checkpoint: Checkpoint


def open_source(
    storage: Storage,
    location: str,
    config: str | None,
    model_type: str | None = None,
    checkpoint_name: str | None = None,
    megatron_legacy: bool = False,
    old_rotary_layout: bool = False,
    fused_order: FusedOrder | None = None,
) -> Source:
    options = source_options(config, model_type, checkpoint_name, megatron_legacy, old_rotary_layout, fused_order)
    source = _read(formats.open_checkpoint(storage, location), options)
    source = _with_side_files(source)
    obstacle = source.checkpoint.obstacle or download_faults.missing_tokenizer(storage, source.checkpoint.side_files)
    return replace(source, checkpoint=replace(source.checkpoint, obstacle=obstacle))


def open_job_source(job: Job) -> Source:
    """The source, under names from which the target can be reached. Under --fill, its tensors are blanks."""
    recipe = job.recipe
    options = source_options(
        recipe.config,
        recipe.model_type,
        recipe.checkpoint_name,
        recipe.megatron_legacy,
        recipe.old_rotary_layout,
        recipe.fused_order,
    )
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
        if choose_target(recipe, source.format) == nemo1.NEMO:
            nemo1.tokenizer_files.pack(job.storage, options.tokenizer, {})  # refuses one that NeMo cannot use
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
    if found.naming == nemo1.NEMO.naming:
        nemo1.artifacts.require_kept(chosen, found)
    return replace(source, checkpoint=chosen)


def _tidied(job: Job, source: Source) -> Checkpoint:
    """What takes a look at the content of files, and matters only to a job."""
    checkpoint = source.checkpoint
    if pointer := download_faults.missing_tokenizer(job.storage, checkpoint.side_files):
        raise BadInputError(pointer)
    stays = choose_target(job.recipe, source.format) in hf.FORMATS
    checkpoint = settle_stored_head(checkpoint, job.storage, may_keep_both=stays)
    return side_files.as_plain_text(checkpoint, source.folder)


def choose_target(recipe: Recipe, source: Format) -> Format:
    """A folder of NeMo 2 may have the suffix of an archive too."""
    is_archive = recipe.destination.endswith(".nemo") and not recipe.destination.startswith(HUB_SCHEME)
    by_suffix = nemo1.NEMO.name if is_archive and source != megatron.NEMO2 else None
    return formats.FORMATS[recipe.to or by_suffix or source.written_as or source.name]


def _exported(job: Job, source: Source) -> Source:
    """With the side files that the job carries, and under names from which the target can be reached."""
    if (source := _with_side_files(source, job)).checkpoint.obstacle:
        raise BadInputError(source.checkpoint.obstacle)
    if choose_target(job.recipe, source.format).naming == source.checkpoint.naming:
        return source
    return replace(source, checkpoint=formats.portable(source.checkpoint))


def _blank(job: Job, folder: Folder, options: SourceOptions) -> Source:
    """A Hugging Face folder's weight files are opened only if its config does not give the shapes."""
    dtype = DTYPES[job.recipe.dtype] if job.recipe.dtype else None
    found = formats.candidates(folder)
    if any(known not in hf.FORMATS for known in found):
        source = _exported(job, _read(folder, options))
        blank = blank_from_headers if source.checkpoint.naming == nemo1.NEMO.naming else blank_from_config
        return replace(source, checkpoint=blank(source.checkpoint, dtype))
    if not found and meta.has_only_params(folder, options):
        _refuse_unheeded(options, meta.META)
        source = _exported(job, Source(folder, meta.META, meta.describe(folder, options)))
        return replace(source, checkpoint=blank_from_config(source.checkpoint, dtype))
    _refuse_unheeded(options, hf.HF)
    if not (found or options.config or folder.find(side_files.CONFIG)) and download_faults.of_other_kind(
        folder, folder.listing.files
    ):
        formats.detect(folder)  # says what is there
    try:
        described = blank_from_config(hf.describe(folder, options), dtype)
    except UnknownShapesError:
        with suppress(BadInputError):
            source = _exported(job, _read(folder, options))
            return replace(source, checkpoint=blank_from_headers(source.checkpoint, dtype))
        raise
    return _exported(job, Source(folder, found[0] if found else hf.HF, described))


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


def _refuse_unheeded(options: SourceOptions, found: Format) -> None:
    for name, spelling in PARTICULAR_OPTIONS.items():
        if getattr(options, name) not in (None, False) and name not in found.takes:
            takers = some(known.name for known in formats.READABLE if name in known.takes)
            raise BadInputError(f"{spelling} does not apply to a {found.name} source. It is for: {takers}.")


def source_options(
    config: str | None,
    model_type: str | None,
    checkpoint_name: str | None = None,
    megatron_legacy: bool = False,
    old_rotary_layout: bool = False,
    fused_order: FusedOrder | None = None,
) -> SourceOptions:
    options = read_config(config) if config else SourceOptions()
    options = replace(options, model_type=model_type, checkpoint_name=checkpoint_name or None, fused_order=fused_order)
    return replace(options, megatron_legacy=bool(megatron_legacy), old_rotary_layout=bool(old_rotary_layout))
