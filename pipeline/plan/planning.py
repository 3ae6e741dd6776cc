"""The steps that move no weights: download, merge, truncate, convert and reshard. Each rewrites a `Draft`."""

from dataclasses import dataclass, replace
from typing import Any

from ...families.common.hugging_face import by_name, by_role
from ...families.common.registry import in_both_spellings
from ...formats import WRITERS
from ...formats.base import MEGATRON_CORE, TRANSFORMERS
from ...formats.tokenizers import raw_tokenizer, stop_tokens
from ...hazards import Hazard, require_allowed
from ...model import ROLES, Checkpoint, Layout
from ...transforms.head import with_head_warning, with_unit_head
from ..job import Job, timed
from ..recipe import DEFAULT_SHARD_SIZE
from . import arithmetic, resuming
from .layout import choose_options
from .setting import sets_stop_tokens
from .source import choose_target, open_job_source
from .transforms import Draft, choose_quantiser, transformed
from .units import Plan, make_plan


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
    resuming.admit(job.recipe, WRITERS.get(job.recipe.to or ""))
    source = open_job_source(job)
    target = choose_target(job.recipe, source.format)
    source = resuming.with_run(job, source, target)
    quantiser = choose_quantiser(job.recipe.quantize, target)
    return Draft(source, target, source.checkpoint, source.checkpoint, arithmetic.open_adapter(job, source), quantiser)


@timed("merge")
def merge(job: Job, draft: Draft) -> Draft:
    """A step only of the jobs that have an adapter."""
    return transformed(job, draft, "merge")


@timed("truncate")
def truncate(job: Job, draft: Draft) -> Draft:
    """Drop experts and layers, and fill what is left."""
    return transformed(job, draft, "truncate")


@timed("convert")
def convert(job: Job, draft: Draft) -> Draft:
    """Dequantise, cast, and key the tensors as the writer takes them. The same draft means that it was idle."""
    source, target = draft.source, draft.target
    expected: Checkpoint[Any] = _made_usable(job, draft, transformed(job, draft, "convert").expected)
    is_as_in_transformers = source.format.framework == TRANSFORMERS or job.recipe.fill != "real"
    if is_as_in_transformers and target.naming is ROLES:
        expected = with_unit_head(expected)
    elif not is_as_in_transformers and target.for_transformers:
        expected = with_head_warning(expected, source.format.framework)
    expected = target.adopt(expected, job.storage, source.format)
    expected = by_role(expected) if target.naming is ROLES else expected
    if (
        expected.config != source.checkpoint.config
        and (config := in_both_spellings(expected.config)) != expected.config
    ):
        expected = replace(expected, config=config)
    converted = expected if expected.naming is target.naming else by_name(expected, target.naming)
    draft = draft if converted is draft.converted else replace(draft, expected=expected, converted=converted)
    return transformed(job, replace(draft, unquantised=expected), "quantise") if draft.quantiser else draft


def _made_usable(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    """With a tokenizer that loads, and stop ids that follow it."""
    stays = draft.source.format.framework == draft.target.framework == TRANSFORMERS
    if draft.target.framework in (TRANSFORMERS, MEGATRON_CORE) and (job.recipe.tokenizer or not stays):
        checkpoint = raw_tokenizer.converted(checkpoint, job.storage)
    return checkpoint if sets_stop_tokens(job) else stop_tokens.following_the_tokenizer(checkpoint, job.storage)


@timed("reshard")
def reshard(job: Job, draft: Draft) -> Blueprint:
    """Cut the model over ranks and files, and the files into units."""
    options = choose_options(job, draft.source, draft.target, draft.converted.model)
    if "max_shard_size" not in draft.target.takes and job.recipe.max_shard_size != DEFAULT_SHARD_SIZE:
        files = "has a file per rank" if draft.target.has_ranks else "is one file"
        warning = f"--max-shard-size has no effect on {draft.target.name}, which {files}."
        draft = replace(draft, converted=draft.converted.warn(warning))
    output = draft.target.plan(draft.converted, replace(options, quantiser=draft.quantiser))
    require_allowed(draft.converted.hazards + output.hazards, job.recipe.allow)
    return Blueprint(draft, options.layout, make_plan(output, job.unit_size))


def plan_job(job: Job) -> Blueprint:
    draft = download(job)
    return reshard(job, convert(job, truncate(job, merge(job, draft) if draft.adapter else draft)))
