"""What writing has in common for all forms: checking the layout, and placing whole tensors on stages."""

from dataclasses import dataclass

from ...errors import BadInputError
from ...model import Checkpoint, Layout
from ...model.families import portable_architecture
from ...tensors import Tensor, concatenate
from ...transforms.precision import main_dtype
from ..parallel_sizes import check_layout, padded_vocab, stage_layers
from .names import EMBEDDING, HEAD, split_expert, split_name


@dataclass(frozen=True)
class Stage:
    """The layers of one pipeline stage, and its whole tensors under their global names.

    `shared` is what every expert-parallel rank holds, and `experts` has what each holds alone.
    """

    layers: range
    shared: dict[str, Tensor]
    experts: list[dict[str, Tensor]]


class Target:
    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self.checkpoint, self.layout = checkpoint, layout
        self.architecture = portable_architecture(checkpoint.config)
        check_layout(self.architecture, layout)
        if odd := [name for name, tensor in checkpoint.tensors.items() if not tensor.dtype.is_plain_float]:
            raise BadInputError(f"{odd[0]} is {checkpoint.tensors[odd[0]].dtype}, and Megatron needs plain floats.")
        self.dtype = main_dtype(checkpoint.tensors.values())
        self.rows = padded_vocab(self.architecture.vocab_size, layout)
        self.local_experts = self.architecture.num_experts // layout.ep
        self.stages = self._place()

    def _place(self) -> list[Stage]:
        splits = stage_layers(self.architecture.num_hidden_layers, self.layout)
        stages = [Stage(layers, {}, [{} for _ in range(self.layout.ep)]) for layers in splits]
        stage_of = {layer: stage for stage in stages for layer in stage.layers}
        for name, tensor in self.checkpoint.tensors.items():
            layer, rest = split_name(name)
            stage = stages[0 if name.startswith("embedding.") else -1] if layer is None else stage_of[layer]
            if name in (EMBEDDING, HEAD):
                spare_rows = self.rows - self.architecture.vocab_size
                tensor = concatenate([tensor, self.checkpoint.padding_for(name, tensor, spare_rows)])
            expert, _ = split_expert(rest)
            (stage.shared if expert is None else stage.experts[expert // self.local_experts])[name] = tensor
        return stages
