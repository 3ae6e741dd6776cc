"""--quantize q8_0 and q4_0, for tensors under GGUF's names."""

from dataclasses import dataclass, replace

from ...errors import some
from ...model import Checkpoint
from ...storage import Storage
from ...tensors import DType, Tensor, cast
from ...tensors.floats import Array
from ...tensors.operations.ggml_blocks import BLOCK, Blocks, Q4Blocks, Q8Blocks, Unblocked
from . import Decoded, Quantiser, Tensors

SUBNORMAL_ERROR = 4e-6  # where float16 has few digits for the step
ROUTER = "ffn_gate_inp.weight"


def is_matrix(name: str, tensor: Tensor) -> bool:
    """Or a stack of them. llama.cpp wants all else in float32."""
    return len(tensor.shape) > 1 and name.endswith(".weight") and not name.endswith(ROUTER)


@dataclass(frozen=True)
class Ggml(Quantiser):
    """`error` is a share of the largest magnitude in a block."""

    title = "ggml's blocks"

    name: str
    blocks: type[Blocks]
    error: float

    def decode(self, name: str, stored: Tensors, storage: Storage) -> Decoded:
        *rows, size = stored[name].shape
        return Decoded(name, Unblocked(stored[name], self.blocks.kind), (*rows, size // self.blocks.size * BLOCK))

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        matrices = {name: tensor for name, tensor in checkpoint.tensors.items() if is_matrix(name, tensor)}
        uneven = {name: cast(own, DType.F16, name) for name, own in matrices.items() if not self.covers(name, own)}
        warning = f"These are float16 and not {self.name}, as their rows do not divide by {BLOCK}: {some(uneven)}."
        return replace(checkpoint, tensors=checkpoint.tensors | uneven).warn(*[warning] * bool(uneven))

    def covers(self, name: str, tensor: Tensor) -> bool:
        return is_matrix(name, tensor) and not tensor.shape[-1] % BLOCK

    def encode(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        return {name: self.blocks(matrix, self.block(matrix), name).result(DType.U8)}

    def block(self, matrix: Tensor) -> tuple[int, int]:
        return 1, BLOCK

    def block_error(self, largest: Array) -> Array:
        return self.error * largest + SUBNORMAL_ERROR


QUANTISERS = (Ggml("q8_0", Q8Blocks, 0.0045), Ggml("q4_0", Q4Blocks, 0.126))
