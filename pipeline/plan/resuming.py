"""--optimizer: which jobs can move a training run, and reading that run."""

from dataclasses import replace

from ...checks import run_state
from ...checks.bytes.comparison import Comparer
from ...errors import BadInputError, some
from ...formats import WRITERS, Writer
from ..job import Job
from ..recipe import DTYPES, Recipe
from .source import Source

CHANGE_THE_MODEL = ("lora", "layers", "experts")


def admit(recipe: Recipe, target: Writer | None) -> None:
    if not recipe.optimizer:
        return
    given = [name for name in CHANGE_THE_MODEL if getattr(recipe, name) is not None] + ["fill"] * (
        recipe.fill != "real"
    )
    if flags := some(f"--{name}" for name in given):
        raise BadInputError(f"--optimizer does not go with {flags}: the state would belong to another model.")
    if target and "optimizer" not in target.takes:
        takers = " or ".join(each.name for each in WRITERS.values() if "optimizer" in each.takes)
        raise BadInputError(
            f"--optimizer does not apply to {target.name}, which gets no optimizer. Give --to {takers}."
        )


def with_run(job: Job, source: Source, target: Writer) -> Source:
    """A sample of every master is held against its weight, so a wrong layout is refused before any weight moves."""
    saved, checkpoint = source.checkpoint.saved_run, replace(source.checkpoint, saved_run=None)
    if not job.recipe.optimizer:
        return replace(source, checkpoint=checkpoint)
    if not saved:
        raise BadInputError(
            f"--optimizer needs a run that Megatron-LM saved with its optimizer, and {source.folder} is none."
        )
    admit(job.recipe, target)
    if (dtype := job.recipe.dtype) and any(tensor.dtype != DTYPES[dtype] for tensor in checkpoint.tensors.values()):
        raise BadInputError(
            f"--optimizer does not go with --dtype {dtype}: the masters would not round to the cast weights."
        )
    checkpoint = saved.read(checkpoint)
    pairs = run_state.masters_and_weights(checkpoint, sampled=True)
    run_state.require_rounding(pairs, job.storage, Comparer(job.storage.read_into, job.memory))
    return replace(source, checkpoint=checkpoint)
