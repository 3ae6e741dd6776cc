"""What a job tells its writer: the recipe's options and sizes, and the source's sizes where the recipe is silent."""

from dataclasses import replace

from ...errors import BadInputError
from ...formats import WRITERS, TargetOptions, Writer
from ...formats.parallel_sizes import with_expert_tp
from ...model import Layout, Model
from ..job import Job
from ..recipe import Recipe, parse_size
from .source import Source


def choose_options(job: Job, source: Source, target: Writer, model: Model | None) -> TargetOptions:
    recipe, defaults = job.recipe, vars(Layout()) | {"etp": 1, "crc": False}
    for name, default in defaults.items():
        if getattr(recipe, name) not in (None, default) and name not in target.takes:
            takers = ", ".join(each.name for each in WRITERS.values() if name in each.takes)
            raise BadInputError(f"--{name.replace('_', '-')} does not apply to {target.name}. It is for --to {takers}.")
    own = {"crc": recipe.crc, "max_shard_size": parse_size(recipe.max_shard_size)}
    layout = _layout(recipe, source, target) if target.has_ranks else Layout()
    if model:
        layout = with_expert_tp(model, layout)
    elif "etp" in target.takes:  # only the source shows a size that its experts allow
        layout = replace(layout, etp=layout.etp or source.checkpoint.layout.etp)
    return TargetOptions(layout, job.storage, own)


def _layout(recipe: Recipe, source: Source, target: Writer) -> Layout:
    chosen = {name: value for name in vars(Layout()) if (value := getattr(recipe, name)) is not None}
    stays = target.name in (source.format.name, source.format.written_as)
    inherited = source.checkpoint.layout if stays else target.default_layout
    if recipe.optimizer:  # the run goes on with its own flags
        inherited = replace(inherited, vocab_multiple=source.checkpoint.layout.vocab_multiple)
    if recipe.layers is not None or recipe.pp not in (None, inherited.pp):
        inherited = replace(inherited, first_stage_layers=None, last_stage_layers=None)
    if recipe.pp not in (None, inherited.pp):
        inherited = replace(inherited, pp_split_rank=None)
    if recipe.tp not in (None, inherited.tp) and (inherited.etp == inherited.tp or recipe.tp % (inherited.etp or 1)):
        inherited = replace(inherited, etp=None)
    return replace(inherited, **chosen)
