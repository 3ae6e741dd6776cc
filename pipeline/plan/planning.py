"""The steps that move no weights: download, truncate, convert and reshard. Each rewrites a `Draft`."""

from dataclasses import dataclass, replace

from ...errors import BadInputError
from ...formats import Format, TargetOptions, hf, megatron, mindspore
from ...formats.hf.config_agreement import without_frequencies
from ...formats.tokenizers import raw_tokenizer, stop_tokens
from ...hazards import Hazard, require_allowed
from ...model import Checkpoint, Layout, rename
from ...model.families import portable_architecture
from ...model.naming import canonical
from ...model.rope_spellings import in_both
from ...transforms.encodings.quantisation import without_stale_statements
from ...transforms.fill import fill_constant, fill_random
from ...transforms.head import with_head_for
from ...transforms.merge.adapter import Adapter
from ...transforms.precision import cast_checkpoint
from ...transforms.select.experts import keep_experts
from ...transforms.select.layers import keep_layers
from ...transforms.ties import without_tied_head
from ..job import Job, timed
from ..recipe import DEFAULT_SHARD_SIZE, DTYPES, parse_size
from . import arithmetic
from .layout import choose_layout
from .source import Source, choose_target, open_job_source
from .units import Plan, make_plan


@dataclass(frozen=True)
class Draft:
    """`expected` is what the output must read back as, under the source's names. `converted` is under the target's."""

    source: Source
    target: Format
    expected: Checkpoint
    converted: Checkpoint
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Blueprint:
    """All that a job will write."""

    draft: Draft
    layout: Layout
    plan: Plan

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.draft.converted.warnings + self.plan.output.warnings

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return self.draft.converted.hazards + self.plan.output.hazards


@timed("download")
def download(job: Job) -> Draft:
    """Pin the source and the adapter, and fetch their configs and tensor headers."""
    source = open_job_source(job)
    target = choose_target(job.recipe, source.format)
    return Draft(source, target, source.checkpoint, source.checkpoint, arithmetic.open_adapter(job, source))


@timed("truncate")
def truncate(job: Job, draft: Draft) -> Draft:
    """Merge the adapter, while layers have the numbers that it knows, and cut. Returns the same draft if idle."""
    whole = draft.expected
    if draft.adapter:
        whole = arithmetic.merged(job, draft.source, draft.target, draft.adapter)
        whole = arithmetic.under_own_names(job, draft.source, draft.target, whole)
    kept = cut(job, whole)
    return draft if kept is draft.expected else replace(draft, expected=kept, converted=kept)


def cut(job: Job, kept: Checkpoint) -> Checkpoint:
    """Drop experts and layers, and fill what is left."""
    if job.recipe.experts is not None:  # first, since the layers that are kept may all be dense
        kept = keep_experts(kept, job.recipe.experts, job.storage)
    if job.recipe.layers is not None:
        kept = keep_layers(kept, job.recipe.layers, job.storage)
        kept = without_stale_statements(kept)  # the quantised layers may all be gone
    if job.recipe.fill != "real":
        kept = fill_constant(kept) if job.recipe.fill == "constant" else fill_random(kept)
    return kept


@timed("convert")
def convert(job: Job, draft: Draft) -> Draft:
    """Dequantise, cast, rename and fuse for the target. Returns the same draft if there is nothing to do."""
    expected = draft.expected
    if job.recipe.dtype or expected.naming != draft.target.naming:
        expected = arithmetic.dequantised(job, draft.target, expected)
    expected = _made_usable(job, draft, expected)
    expected = draft.target.adopt(expected, job.storage)
    if expected.naming != draft.target.naming:
        expected = canonical(expected, portable_architecture(expected.config))
    if draft.target in hf.FORMATS:  # a source that was quantised still has them
        expected = without_frequencies(expected)
    if draft.target == hf.HF:
        expected = without_tied_head(expected)
    if job.recipe.dtype:
        expected = cast_checkpoint(expected, DTYPES[job.recipe.dtype], for_transformers=draft.target in hf.FORMATS)
    expected = with_head_for(expected, draft.target.naming)
    if expected.config != draft.source.checkpoint.config and (config := in_both(expected.config)) != expected.config:
        expected = replace(expected, config=config)
    if expected is draft.expected:
        return draft
    return replace(draft, expected=expected, converted=rename(expected, draft.target.naming))


def _made_usable(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    """With a tokenizer that loads, and stop ids that follow it."""
    stays = draft.source.format in hf.FORMATS and draft.target in hf.FORMATS
    if draft.target in (*hf.FORMATS, *megatron.FORMATS) and (job.recipe.tokenizer or not stays):
        checkpoint = raw_tokenizer.converted(checkpoint, job.storage)
    return stop_tokens.following_the_tokenizer(checkpoint, job.storage)


@timed("reshard")
def reshard(job: Job, draft: Draft) -> Blueprint:
    """Cut the model over ranks and files, and the files into units."""
    layout = choose_layout(job.recipe, draft.source, draft.target)
    if draft.target not in hf.FORMATS and job.recipe.max_shard_size != DEFAULT_SHARD_SIZE:
        files = "has a file per rank" if draft.target.has_ranks else "is one file"
        warning = f"--max-shard-size has no effect on {draft.target.name}, which {files}."
        draft = replace(draft, converted=draft.converted.warn(warning))
    if job.recipe.crc:
        if draft.target != mindspore.MINDSPORE:
            raise BadInputError(f"--crc does not apply to {draft.target.name}. It is for --to mindspore.")
        draft = replace(draft, converted=mindspore.with_crc(draft.converted))
    output = draft.target.plan(
        draft.converted, TargetOptions(layout, parse_size(job.recipe.max_shard_size), job.storage)
    )
    require_allowed(draft.converted.hazards + output.hazards, job.recipe.allow)
    return Blueprint(draft, layout, make_plan(output, job.unit_size))


def plan_job(job: Job) -> Blueprint:
    return reshard(job, convert(job, truncate(job, download(job))))
