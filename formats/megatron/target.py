"""What writing has in common for all forms: checking the layout, and placing whole tensors on stages."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...errors import BadInputError, CheckFailedError
from ...families.common.hugging_face import fused
from ...families.common.registry import family
from ...model import EMBEDDING, HEAD, Checkpoint, Layout, Naming, Role
from ...model.naming import Bound
from ...model.structure import PREDICTOR, TEXT
from ...tensors import Tensor, concatenate
from ...transforms.precision import main_dtype
from ..parallel_sizes import check_layout, in_first_stage, padded_vocab, stage_layers
from . import names


class Placed(NamedTuple):
    bound: Bound
    site: names.Site
    tensor: Tensor

    def within(self, expert: str) -> str:
        """Its name after the site's prefix, with this spelling of its expert."""
        name = self.bound.name.removeprefix(self.site.prefix)
        return (
            name if self.bound.expert is None else name.replace(f"experts.{self.bound.expert}.", f"experts.{expert}", 1)
        )


@dataclass(frozen=True)
class Stage:
    """`shared` is what every expert-parallel rank of a pipeline stage holds, and `experts` what each holds alone."""

    layers: range
    shared: list[Placed]
    experts: list[list[Placed]]


class Target:
    def __init__(self, checkpoint: Checkpoint[Role], layout: Layout, naming: Naming = names.TORCH_DIST) -> None:
        self.checkpoint, self.layout, self.model = checkpoint, layout, checkpoint.known_model
        self.facts, self.family = self.model.facts, family(self.model.family)
        check_layout(self.model, layout)
        self.dtype = main_dtype(checkpoint.tensors.values())
        self.rows = padded_vocab(self.facts.vocab_size, layout)
        self.local_experts, self.etp = self.facts.num_experts // layout.ep, layout.etp or layout.tp
        self.blocks_per_layer = self.family.megatron.layer_count(self.model) // len(
            self.model.text.layers
        )  # as Core counts
        self.tables: dict[Role, Placed] = {}
        self._naming, self.stages = naming, self._place(naming)

    def states(self) -> dict[str, "Target"]:
        """Each kind of the optimizer's state, placed as the weights are. Those stand in for what is no parameter."""
        weights, run = self.checkpoint, self.checkpoint.run
        kinds = {kind: weights.state(kind) for kind in (run.state if run else ())}
        return {
            kind: Target(replace(own, tensors=weights.tensors | own.tensors), self.layout, self._naming)
            for kind, own in kinds.items()
        }

    def _place(self, naming: Naming) -> list[Stage]:
        size = self.blocks_per_layer
        in_layers = stage_layers(len(self.model.text.layers), self.layout, in_first_stage(self.model))
        splits = [range(own.start * size, own.stop * size) for own in in_layers]
        stages = [Stage(layers, [], [[] for _ in range(self.layout.ep)]) for layers in splits]
        starts = (own.start // size for own in splits if naming is names.IN_MEMORY)
        if torn := [layer for layer in starts if layer in self.facts.index_sharing_layers]:
            raise BadInputError(
                f"A pipeline stage would start at layer {torn[0]}, which uses the index of an earlier layer. "
                "Choose another --pp or --first-stage-layers, or write --to bridge, which places the stages itself."
            )
        stage_of = {layer: stage for stage in stages for layer in stage.layers}
        sites = names.sites(self.model, naming is names.TORCH_DIST)
        for bound, tensor in fused(self.checkpoint, naming):
            if not tensor.dtype.is_plain_float and bound.place.block.slot not in ("opaque", "integers"):
                raise BadInputError(f"{bound.name} is {tensor.dtype}, and Megatron needs plain floats.")
            placed = Placed(bound, site := sites[bound.place].of(bound.name, len(self.model.text.layers)), tensor)
            if bound.place.layer is None and (role := bound.roles()[0][0]) in (EMBEDDING, HEAD):
                padding = self.checkpoint.padding_for(role, tensor, self.rows - self.facts.vocab_size)
                placed = self.tables[role] = placed._replace(tensor=concatenate([tensor, padding]))
            is_last = bound.place.component == PREDICTOR or (bound.place.component == TEXT and bound.place.position < 0)
            stage = stages[-is_last] if site.layer is None else stage_of[site.layer]
            (stage.shared if bound.expert is None else stage.experts[bound.expert // self.local_experts]).append(placed)
        return stages


def check_padding(actual: Checkpoint[Any], layout: Layout) -> None:
    for item in () if actual.vocab_is_padded else actual.padding:
        size = actual.known_model.facts.vocab_size
        if (rows := size + item.rows.shape[0]) != (planned := padded_vocab(size, layout)):
            raise CheckFailedError(f"{item.where} is padded to {rows} rows in the output, and not to {planned}.")
