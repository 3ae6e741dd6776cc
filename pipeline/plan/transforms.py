"""The transforms of a job, in the order in which they apply. Each sees tensors under the names that users know."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...errors import BadInputError
from ...families.common.hugging_face import by_name, with_repeats_renewed
from ...formats import WRITERS, Writer
from ...model import Checkpoint
from ...transforms.encodings import Quantiser
from ...transforms.encodings.quantisation import without_stale_statements
from ...transforms.fill import fill_constant, fill_random
from ...transforms.merge.adapter import Adapter
from ...transforms.precision import cast_checkpoint
from ...transforms.select.experts import keep_experts
from ...transforms.select.layers import keep_layers
from ..job import Job
from ..recipe import DTYPES
from . import arithmetic, setting
from .source import Source


@dataclass(frozen=True)
class Draft:
    """`expected` is what the output must read back as. `converted` is the same, as the writer takes it.

    Both stay in plain floats under a `quantiser`: the writer encodes, and validation decodes.
    """

    source: Source
    target: Writer
    expected: Checkpoint[Any]
    converted: Checkpoint[Any]
    adapter: Adapter | None = None
    quantiser: Quantiser | None = None
    unquantised: Checkpoint[Any] | None = None  # `expected`, before the quantiser prepared it


def choose_quantiser(name: str | None, target: Writer) -> Quantiser | None:
    found = next((each for each in target.quantisers if each.name == name), None)
    if name and not found:
        takers = ", ".join(each.name for each in WRITERS.values() if any(own.name == name for own in each.quantisers))
        raise BadInputError(f"--quantize {name} does not apply to {target.name}. It is for --to {takers}.")
    return found


class Transform(NamedTuple):
    step: str
    is_wanted: Callable[[Job, Draft], object]
    apply: Callable[[Job, Draft, Checkpoint], Checkpoint]


def _merge(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    merged = arithmetic.merged(job, draft.source, draft.target, draft.adapter) if draft.adapter else checkpoint
    return with_repeats_renewed(checkpoint, merged)


def _select(job: Job, _draft: Draft, kept: Checkpoint) -> Checkpoint:
    if job.recipe.experts is not None:  # first, since the layers that are kept may all be dense
        kept = keep_experts(kept, job.recipe.experts, job.storage)
    if job.recipe.layers is None:
        return kept
    return without_stale_statements(keep_layers(kept, job.recipe.layers, job.storage))  # no quantised layer may be left


def _set(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    return setting.with_set_fields(job, draft.target, checkpoint)


def _fill(job: Job, _draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    return fill_constant(checkpoint) if job.recipe.fill == "constant" else fill_random(checkpoint)


def _dequantise(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    return arithmetic.dequantised(job, draft.target, checkpoint)


def cast(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    if not job.recipe.dtype:
        return checkpoint
    return cast_checkpoint(checkpoint, DTYPES[job.recipe.dtype], arithmetic.dtype_rule(job, draft.target, checkpoint))


def _quantise(_job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    return replace(draft.quantiser.prepare(checkpoint)) if draft.quantiser else checkpoint


TRANSFORMS = (
    Transform("merge", lambda _job, draft: draft.adapter, _merge),  # while layers have the numbers that it knows
    Transform("truncate", lambda job, _draft: job.recipe.layers is not None or job.recipe.experts is not None, _select),
    Transform("truncate", lambda job, _draft: job.recipe.set, _set),
    Transform("truncate", lambda job, _draft: job.recipe.fill != "real", _fill),
    Transform(
        "convert",
        lambda job, draft: (
            job.recipe.dtype or draft.quantiser or not (draft.target.for_transformers or draft.expected.model)
        ),
        _dequantise,
    ),
    Transform("convert", lambda job, _draft: job.recipe.dtype, cast),
    Transform("quantise", lambda _job, draft: draft.quantiser, _quantise),  # last, under the writer's names
)


def transformed(job: Job, draft: Draft, step: str) -> Draft:
    """After those of this step. Returns the same draft if they change nothing."""
    if not (wanted := [each for each in TRANSFORMS if each.step == step and each.is_wanted(job, draft)]):
        return draft
    before = after = by_name(draft.expected) if draft.expected.model else draft.expected
    for transform in wanted:
        after = transform.apply(job, draft, after)
    return draft if after is before else replace(draft, expected=after, converted=after)
