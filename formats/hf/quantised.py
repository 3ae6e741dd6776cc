"""A Hugging Face folder with FP8 weights, in which each weight and its scales come from one read."""

from dataclasses import replace

from ...containers import Segment, safetensors
from ...errors import some
from ...model import Checkpoint
from ...tensors import Tensor
from ...transforms.encodings.fp8_output import Fp8Output
from ..base import Laned, Output
from . import serving

Tensors = dict[str, Tensor]


class Quantised:
    """`layout` and `size_bound` stand in for those of safetensors."""

    def __init__(self, plain: Checkpoint, quantiser: Fp8Output) -> None:
        self._quantiser = quantiser
        self._matrices = {name: own for name, own in plain.tensors.items() if quantiser.covers(name, own)}
        self._scales = {name: name + quantiser.scale_suffix for name in self._matrices}
        self._scale_names = set(self._scales.values())
        tensors = dict(plain.tensors)
        for name, matrix in self._matrices.items():
            tensors |= quantiser.encode(name, matrix)
        config = plain.config | {"quantization_config": quantiser.statement(plain)}
        self.checkpoint = replace(plain, tensors=tensors, config=config)

    def size_bound(self, name: str, tensor: Tensor, limit: int) -> int:
        """A weight counts for its scales too, which keeps them in its file."""
        names = [] if name in self._scale_names else [name, *filter(None, [self._scales.get(name)])]
        return sum(safetensors.size_bound(own, self.checkpoint.tensors[own], limit) for own in names)

    def layout(self, shard: Tensors) -> list[Segment]:
        weights = [name for name in shard if self._scales.get(name) in shard]
        last = {name: shard[name] for name in (*map(self._scales.__getitem__, weights), *weights)}
        others = {name: tensor for name, tensor in shard.items() if name not in last}
        if sum(tensor.nbytes for tensor in others.values()) % 4:  # the scales would not be aligned
            return safetensors.layout(shard)
        return Laned(safetensors.layout(others, last), [[len(others)], [len(weights)] * 2])

    def described(self, output: Output) -> Output:
        size = self._quantiser.block(next(iter(self._matrices.values())))[0]
        partial = [name for name, own in self._matrices.items() if any(n > size and n % size for n in own.shape)]
        warning = (
            f"The last block is partial in {some(partial, 2)}. Without a GPU, transformers takes the size of a block "
            "from the shapes, and then fails or computes wrongly. --quantize fp8-channel has no blocks."
        )
        verdict = serving.verdict(self._matrices, self.checkpoint.config, size)
        return replace(output, warnings=(*output.warnings, *[warning] * bool(partial)), serving=verdict)
