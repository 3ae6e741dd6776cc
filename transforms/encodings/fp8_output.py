"""--quantize fp8 and fp8-channel, for tensors under Hugging Face's names."""

from abc import abstractmethod
from typing import ClassVar

from ...errors import BadInputError, some
from ...model import Checkpoint, Config
from ...tensors import DType, Tensor
from ...tensors.floats import Array
from ...tensors.operations.to_fp8 import LARGEST, Fp8Codes, Fp8Scales
from . import Quantiser, projections
from .fp8 import USUAL_BLOCK, Fp8


class Fp8Output(Fp8, Quantiser):
    dtype = DType.F8_E4M3
    relative_error = 1 / 17  # half a step among the normal numbers
    scale_suffix: ClassVar[str]

    @abstractmethod
    def statement(self, plain: Checkpoint) -> Config:
        """The `quantization_config`, which lists the modules that are not quantised."""

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = projections.with_experts_apart(checkpoint)
        covered = {name: tensor for name, tensor in checkpoint.tensors.items() if self.covers(name, tensor)}
        if not covered:
            raise BadInputError(
                f"--quantize {self.name} finds no projection of attention or of an MLP among this model's tensors "
                f"({some(checkpoint.tensors)}). Leave the option out."
            )
        if wide := [name for name, tensor in covered.items() if tensor.dtype == DType.F64]:
            raise BadInputError(f"{wide[0]} is float64. Give --dtype beside --quantize.")
        if stacked := projections.stacked_experts(checkpoint):
            return checkpoint.warn(
                f"These stay unquantised, since transformers loads them only stacked: {some(stacked)}."
            )
        return checkpoint

    def covers(self, name: str, tensor: Tensor) -> bool:
        return projections.is_projection(name, tensor)

    def encode(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        return {
            name: Fp8Codes(matrix, self.block(matrix), name).result(DType.F8_E4M3),
            name + self.scale_suffix: Fp8Scales(matrix, self.block(matrix), name).result(DType.F32),
        }

    def block_error(self, largest: Array) -> Array:
        """Half a step among the subnormal numbers."""
        return largest / (LARGEST * 1024) + 1e-40


class InBlocks(Fp8Output):
    name, scale_suffix = "fp8", "_scale_inv"

    def block(self, matrix: Tensor) -> tuple[int, int]:
        return USUAL_BLOCK

    def statement(self, plain: Checkpoint) -> Config:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [*USUAL_BLOCK],
            "modules_to_not_convert": projections.other_modules(plain),
        }


class ByChannel(Fp8Output):
    name, scale_suffix = "fp8-channel", "_scale"

    def block(self, matrix: Tensor) -> tuple[int, int]:
        return 1, matrix.shape[1]

    def statement(self, plain: Checkpoint) -> Config:
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "channel", "dynamic": False},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "ignore": projections.with_loaded_names(projections.other_modules(plain), plain.config),
            "config_groups": {"group_0": group},
        }


QUANTISERS = (InBlocks(frozenset([USUAL_BLOCK])), ByChannel(unblocked=True))
