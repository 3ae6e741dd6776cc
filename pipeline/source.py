"""Opening a source: pinning it, detecting its format, and reading its headers."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .. import formats
from ..containers import json_text, yaml_text
from ..errors import BadInputError, some
from ..formats import Format, SourceOptions, hf, megatron, meta, nemo, tokenizer_swap
from ..models import Checkpoint
from ..models.blank import UnknownShapesError, blank_from_config, blank_from_headers
from ..storage import Folder, Storage
from ..storage.folder import HUB_SCHEME
from ..storage.local import disk_errors
from .job import Job
from .recipe import DTYPES, Recipe

PARTICULAR_OPTIONS = {
    "params": "A params.json as --config",
    "hparams": "A YAML file as --config",
    "checkpoint_name": "--checkpoint-name",
    "megatron_legacy": "--megatron-legacy",
    "old_rotary_layout": "--old-rotary-layout",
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
) -> Source:
    options = source_options(config, model_type, checkpoint_name, megatron_legacy, old_rotary_layout)
    return _read(storage.open(location), options)


def open_job_source(job: Job) -> Source:
    """The source, under names from which the target can be reached. Under --fill, its tensors are blanks."""
    recipe = job.recipe
    options = source_options(
        recipe.config, recipe.model_type, recipe.checkpoint_name, recipe.megatron_legacy, recipe.old_rotary_layout
    )
    if recipe.tokenizer:
        options = replace(options, tokenizer=tokenizer_swap.collect(job.storage, recipe.tokenizer))
    folder = job.storage.open(job.source)
    source = _exported(job, _read(folder, options)) if recipe.fill == "real" else _blank(job, folder, options)
    if options.tokenizer and "tokenizer" not in source.format.takes:
        if choose_target(recipe, source.format) == nemo.NEMO:
            nemo.tokenizer_files.pack(job.storage, options.tokenizer, {})  # refuses one that NeMo cannot use
        return replace(source, checkpoint=tokenizer_swap.swap(source.checkpoint, options.tokenizer, job.storage))
    return source


def choose_target(recipe: Recipe, source: Format) -> Format:
    """A folder of NeMo 2 may have the suffix of an archive too."""
    is_archive = recipe.destination.endswith(".nemo") and not recipe.destination.startswith(HUB_SCHEME)
    by_suffix = nemo.NEMO.name if is_archive and source != megatron.NEMO2 else None
    return formats.FORMATS[recipe.to or by_suffix or source.written_as or source.name]


def _exported(job: Job, source: Source) -> Source:
    if source.checkpoint.obstacle:
        raise BadInputError(source.checkpoint.obstacle)
    if choose_target(job.recipe, source.format).naming == source.checkpoint.naming:
        return source
    return replace(source, checkpoint=source.format.export(source.checkpoint))


def _blank(job: Job, folder: Folder, options: SourceOptions) -> Source:
    """A Hugging Face folder's weight files are opened only if its config does not give the shapes."""
    dtype = DTYPES[job.recipe.dtype] if job.recipe.dtype else None
    found = [known for known in formats.READABLE if known.detect(folder)]
    if any(known not in hf.FORMATS for known in found):
        source = _exported(job, _read(folder, options))
        blank = blank_from_headers if source.checkpoint.naming == nemo.NEMO.naming else blank_from_config
        return replace(source, checkpoint=blank(source.checkpoint, dtype))
    if not found and meta.has_only_params(folder, options):
        _refuse_unheeded(options, meta.META)
        source = _exported(job, Source(folder, meta.META, meta.describe(folder, options)))
        return replace(source, checkpoint=blank_from_config(source.checkpoint, dtype))
    _refuse_unheeded(options, hf.HF)
    try:
        return Source(folder, found[0] if found else hf.HF, blank_from_config(hf.describe(folder, options), dtype))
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
        checkpoint = found.read(folder, options)
    except BadInputError:
        storage.distrust(folder)  # a header that was damaged on its way must not fail every later job too
        raise
    if checkpoint.obstacle:
        storage.distrust(folder)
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
) -> SourceOptions:
    options = _read_config(Path(config).expanduser()) if config else SourceOptions()
    options = replace(options, model_type=model_type, checkpoint_name=checkpoint_name or None)
    return replace(options, megatron_legacy=bool(megatron_legacy), old_rotary_layout=bool(old_rotary_layout))


def _read_config(path: Path) -> SourceOptions:
    with disk_errors("read the config", path):
        content = path.read_bytes()
    if path.suffix.lower() in (".yaml", ".yml"):
        return SourceOptions(hparams=yaml_text.parse_mapping(content, str(path)))
    config = json_text.parse_object(content, str(path))
    if "model_type" in config:
        return SourceOptions(config)
    if "dim" in config:
        return SourceOptions(params=config)
    raise BadInputError(
        f"{path} has no model_type, so it is not a Hugging Face config.json, and no dim, so it is not a params.json."
    )
