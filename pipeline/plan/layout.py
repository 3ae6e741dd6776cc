"""Which parallel layout a job writes: the recipe's sizes, and the source's where the recipe is silent."""

from dataclasses import replace

from ...errors import BadInputError
from ...formats import Format, nemo1
from ...model import Layout
from ..recipe import Recipe
from .source import Source


def choose_layout(recipe: Recipe, source: Source, target: Format) -> Layout:
    chosen = {name: value for name in vars(Layout()) if (value := getattr(recipe, name)) is not None}
    if recipe.pp_split_rank and target != nemo1.NEMO:
        raise BadInputError(f"--pp-split-rank does not apply to {target.name}. It is for t5, bart and nmt in nemo.")
    if not target.has_ranks:
        if parallel := [name for name, value in chosen.items() if value != getattr(Layout(), name)]:
            flag = parallel[0].replace("_", "-")
            raise BadInputError(
                f"--{flag} does not apply to {target.name}. Add --to megatron, or another format that has ranks."
            )
        return Layout()
    stays = target.name in (source.format.name, source.format.written_as)
    inherited = source.checkpoint.layout if stays else target.default_layout
    if recipe.layers is not None or recipe.pp not in (None, inherited.pp):
        inherited = replace(inherited, first_stage_layers=None, last_stage_layers=None)
    if recipe.pp not in (None, inherited.pp):
        inherited = replace(inherited, pp_split_rank=None)
    return replace(inherited, **chosen)
