"""The two rewrites that change values, for a job: dequantising, and merging --lora."""

from dataclasses import replace
from typing import Any

from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE, by_name
from ...families.common.registry import model_of
from ...formats import Writer, peft, portable
from ...formats.carrying import selection
from ...formats.files import download_faults
from ...formats.peft import peft_files
from ...model import HEAD, Checkpoint
from ...storage import Folder
from ...storage.opening import open_location
from ...tensors import computed
from ...tensors.computed import Compute
from ...tensors.operations.computed_once import remembered
from ...transforms.encodings import DTypeOf
from ...transforms.encodings.decoding import dequantise
from ...transforms.encodings.schemes import encodings_of, titles
from ...transforms.merge.adapter import Adapter
from ...transforms.merge.lora import Arithmetic, merge
from ...transforms.merge.lora_config import held_to_trained_sizes, unties, with_trained_config
from ...transforms.merge.lora_effect import Examiner
from ...transforms.merge.lora_further import with_further_tensors
from ...transforms.merge.lora_head import with_trained_head
from ...transforms.precision import cast_rule, stated_dtype
from ..job import Job
from ..recipe import DTYPES, Recipe
from .source import Source, choose_target

SHARE_FOR_LENGTHS = 8  # of --memory: DoRA's lengths are worked out beside the blocks that wait for them


def open_adapter(job: Job, source: Source) -> Adapter | None:
    """Pin the adapter, and fetch its config and tensor headers."""
    if not (job.lora and job.recipe.lora):
        return source.adapter
    if source.adapter:
        raise BadInputError("The source has an adapter of its own. Merge that first, and then give --lora.")
    if job.recipe.fill != "real":
        raise BadInputError("--fill replaces every weight, so --lora would have no effect. Leave one of them out.")
    try:
        folder = open_location(job.storage, job.lora).directory
    except BadInputError as error:
        raise BadInputError(f"--lora cannot be opened. {error}") from None
    try:
        return peft.read(folder, job.recipe.exclude, is_source=_is_source(folder, source))
    except BadInputError as error:
        job.storage.distrust(folder.location)  # a header that was damaged on its way must not fail every later job too
        raise BadInputError(download_faults.explain(folder, str(error))) from None


def dequantised(job: Job, target: Writer, checkpoint: Checkpoint, compute: Compute = computed) -> Checkpoint:
    """The checkpoint in plain floats. If it is quantised, the recipe must say what it becomes."""
    if job.recipe.dtype:
        return dequantise(checkpoint, dtype_rule(job, target, checkpoint), job.storage, compute)
    if job.recipe.quantize:
        dtype = stated_dtype(checkpoint.config) or DTYPES["bf16"]
        return dequantise(checkpoint, lambda _name, _tensor: dtype, job.storage, compute)
    if encodings := encodings_of(checkpoint, job.storage):
        needer = "--lora" if job.recipe.lora else "a merge" if target.for_transformers else f"the format {target.name}"
        raise BadInputError(
            f"The source is quantised to {titles(encodings)} (see its quantization_config), and {needer} needs plain "
            "floats. Dequantise it with --dtype bf16."
        )
    return checkpoint


def merged(
    job: Job, source: Source, target: Writer, adapter: Adapter, compute: Compute = computed, *, examines: bool = True
) -> Checkpoint:
    """The whole source with the adapter in it, under Hugging Face's names. Only what it changes is cast."""
    stored = portable(source.checkpoint)
    base = dequantised(job, target, by_name(stored), compute)
    base, adapter, used = _as_trained(base, adapter)
    arithmetic = Arithmetic(
        dtype_rule(job, target, base),
        compute,
        lambda tensor, name: remembered(tensor, name, job.storage, job.memory // SHARE_FOR_LENGTHS),
        Examiner(job.storage, job.memory) if examines and compute is computed else None,
    )
    result = held_to_trained_sizes(base.config, merge(base, adapter, arithmetic), adapter.trained_config)
    if stored.naming != HUGGING_FACE and (model := model_of(base.config)).facts.normalized_head:
        head = HUGGING_FACE.name_of(HEAD, model)
        if result.tensors.get(head) != base.tensors.get(head):
            raise BadInputError(f"--lora cannot change {head}, which {source.format.name} holds normalised. Use hf.")
    if stored.naming is not source.checkpoint.naming:
        result = result.warn(
            f"With --lora, the {target.name} config is written afresh, and loses the settings that change no output."
        )
    if job.recipe.lora:
        result = result.warn(*peft.other_base(adapter, source.folder.location))
    result = _with_side_files(job, source, result, adapter, used)
    return peft_files.held_to_tokenizer(base, result, adapter, is_given=bool(job.recipe.tokenizer))


def as_trained(source: Source) -> Checkpoint[Any]:
    """For a look at a source: with its own adapter merged, as by a job without options. No weight is read."""
    if not source.adapter or source.checkpoint.obstacle:
        return source.checkpoint
    job = Job(Recipe(source=source.folder.location, destination="-"), source.folder.storage.cache_dir)
    job.storage = source.folder.storage
    return merged(job, source, choose_target(job.recipe, source.format), source.adapter, examines=False)


def dtype_rule(job: Job, target: Writer, checkpoint: Checkpoint) -> DTypeOf:
    if not job.recipe.dtype:
        return lambda _name, tensor: tensor.dtype
    dtype, spares_vectors = DTYPES[job.recipe.dtype], target.widens_vectors
    return cast_rule(checkpoint.config, dtype, for_transformers=target.for_transformers, spares_vectors=spares_vectors)


def _as_trained(base: Checkpoint, adapter: Adapter) -> tuple[Checkpoint, Adapter, list[str]]:
    """The model as training built it, the adapter with all that was saved for it, and the further files of that."""
    base = with_trained_head(with_trained_config(base, adapter.trained_config), adapter)
    adapter, used = with_further_tensors(base, adapter)
    if unties(base.config, adapter.trained_config):
        adapter = replace(adapter, saved=[item._replace(is_own=True) for item in adapter.saved])
    return base.warn(f"The tensors of {some(used)} beside the adapter are merged too.") if used else base, adapter, used


def _with_side_files(job: Job, source: Source, merged: Checkpoint, adapter: Adapter, used: list[str]) -> Checkpoint:
    if _is_source(adapter.folder, source):
        return replace(merged, side_files={name: file for name, file in merged.side_files.items() if name not in used})
    recipe = job.recipe
    wishes = selection.Wishes(
        recipe.include,
        recipe.exclude,
        is_cut=recipe.layers is not None or recipe.experts is not None,
        gives_tokenizer=bool(recipe.tokenizer),
        gives_config=True,
    )
    return peft_files.with_adapters_files(merged, adapter, used, wishes)


def _is_source(folder: Folder, source: Source) -> bool:
    return folder.location == source.folder.directory.location
