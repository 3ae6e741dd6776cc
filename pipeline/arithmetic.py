"""The two rewrites that change values, for a job: dequantising FP8, and merging --lora."""

from ..errors import BadInputError
from ..formats import Format, causes, hf, peft, portable, tokenizer_swap
from ..models import Checkpoint, rename
from ..models.adapter import Adapter
from ..models.families import read_architecture
from ..models.fp8 import dequantise
from ..models.lora import Arithmetic, merge
from ..models.lora_vocabulary import is_resized
from ..models.naming import HUGGING_FACE
from ..models.precision import DTypeOf, cast_checkpoint, cast_rule
from ..models.quantisation import fp8_scheme
from ..tensors import computed
from ..tensors.computed import Compute
from ..tensors.remembered import remembered
from .job import Job
from .recipe import DTYPES
from .source import Source

SHARE_FOR_LENGTHS = 8  # of --memory: DoRA's lengths are worked out beside the blocks that wait for them


def open_adapter(job: Job) -> Adapter | None:
    """Pin the adapter, and fetch its config and tensor headers."""
    if not job.lora:
        return None
    if job.recipe.fill != "real":
        raise BadInputError("--fill replaces every weight, so --lora would have no effect. Leave one of them out.")
    try:
        folder = job.storage.open(job.lora).directory
    except BadInputError as error:
        raise BadInputError(f"--lora cannot be opened. {error}") from None
    try:
        return peft.read(folder)
    except BadInputError as error:
        job.storage.distrust(folder)  # a header that was damaged on its way must not fail every later job too
        raise BadInputError(causes.explain(folder, str(error))) from None


def dequantised(job: Job, target: Format, checkpoint: Checkpoint, compute: Compute = computed) -> Checkpoint:
    """The checkpoint in plain floats. One that is quantised must be FP8, and the recipe must say what it becomes."""
    if job.recipe.dtype:
        return dequantise(checkpoint, _dtype_rule(job, target, checkpoint), job.storage, compute)
    if fp8_scheme(checkpoint, job.storage):
        needer = "--lora" if job.recipe.lora else f"the format {target.name}"
        raise BadInputError(
            f"The source is quantised to FP8 (see its quantization_config), and {needer} needs plain floats. "
            "Dequantise it with --dtype bf16."
        )
    return checkpoint


def merged(job: Job, source: Source, target: Format, adapter: Adapter, compute: Compute = computed) -> Checkpoint:
    """The whole source with the adapter in it, under Hugging Face's names. Only what it changes is cast."""
    stored = portable(source.checkpoint)
    base = dequantised(job, target, rename(stored, HUGGING_FACE), compute)
    arithmetic = Arithmetic(
        _dtype_rule(job, target, base),
        compute,
        lambda tensor, name: remembered(tensor, name, job.storage, job.memory // SHARE_FOR_LENGTHS),
    )
    result = merge(base, adapter, arithmetic)
    if stored.naming != HUGGING_FACE and (architecture := read_architecture(base.config)).normalized_head:
        head = HUGGING_FACE.name_of("head", architecture)
        if result.tensors[head] != base.tensors[head]:
            raise BadInputError(f"--lora cannot change {head}, which {source.format.name} holds normalised. Use hf.")
    return _with_tokenizer(job, result, adapter, is_resized=is_resized(base.config, result.config))


def under_own_names(job: Job, source: Source, target: Format, checkpoint: Checkpoint) -> Checkpoint:
    """What `merged` gave, named as the source is. Tensors that are fused there must have one dtype by then."""
    if job.recipe.dtype:
        checkpoint = cast_checkpoint(checkpoint, DTYPES[job.recipe.dtype], for_transformers=target in hf.FORMATS)
    if (naming := portable(source.checkpoint).naming) != source.checkpoint.naming:
        checkpoint = checkpoint.warn(
            f"With --lora, the {target.name} config is written afresh, and loses the settings that change no output."
        )
    return rename(checkpoint, naming)


def _dtype_rule(job: Job, target: Format, checkpoint: Checkpoint) -> DTypeOf:
    if not job.recipe.dtype:
        return lambda _name, tensor: tensor.dtype
    return cast_rule(checkpoint.config, DTYPES[job.recipe.dtype], for_transformers=target in hf.FORMATS)


def _with_tokenizer(job: Job, checkpoint: Checkpoint, adapter: Adapter, *, is_resized: bool) -> Checkpoint:
    if job.recipe.tokenizer:
        return checkpoint
    if is_resized and adapter.tokenizer:
        return tokenizer_swap.swap(checkpoint, adapter.tokenizer, job.storage).warn("The tokenizer is the adapter's.")
    if is_resized:
        return checkpoint.warn("The adapter has no tokenizer for its vocabulary. Give one with --tokenizer.")
    if adapter.tokenizer:
        return checkpoint.warn(
            "The adapter was saved with a tokenizer, but the source's is kept. If training changed its tokens or its "
            "chat template, give the adapter as --tokenizer too."
        )
    return checkpoint
