"""Q8_0 and Q4_0: every 32 values of a row become a float16 step and their codes. The bytes are `gguf.quantize`'s."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...errors import BadWeightsError
from ..computed import Operation, Region, within
from ..dtypes import DType
from ..expressions import Tensor
from ..floats import Array
from .banded import Banded

BLOCK = 32
BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 itself would carry this very value to 1
LOW_BITS = 0x0101_0101_0101_0101


class Blocks(Banded):
    kind: ClassVar[str]  # ggml's name
    size: ClassVar[int]  # of a block, in bytes

    @property
    def columns(self) -> int:
        return self.source.shape[1] // BLOCK * self.size

    def describe(self) -> list[Any]:
        return [self.kind, self.source.describe()]

    @abstractmethod
    def rounded(self, bits: Array, magnitudes: Array, largest: Array) -> tuple[Array, Array]:
        """Each block's step, and its codes as one item."""

    def write_bands(self, inputs: Sequence[Array], out: Array) -> None:
        blocks = out.view([("step", "<f2"), ("codes", f"V{self.size - 2}")])
        for rows, magnitudes, largest in self.chunks(inputs[0]):
            steps, blocks["codes"][rows] = self.rounded(inputs[0][rows], magnitudes, largest)
            if np.isinf(np.float16(np.abs(steps).max())):
                raise BadWeightsError(f"{self.name} holds {largest.max():g}, which is too large for {self.kind}.")
            blocks["step"][rows] = steps


class Q8Blocks(Blocks):
    kind, size = "Q8_0", 34

    def rounded(self, bits: Array, magnitudes: Array, largest: Array) -> tuple[Array, Array]:
        inverses = 1 / (steps := largest / 127)
        inverses[np.isinf(inverses)] = 0
        values = self.widened(magnitudes)
        values *= self.spread(inverses)
        values += BELOW_HALF
        codes, signs = values.astype(np.int8), (_signed(bits) >> 8 * bits.itemsize - 1).astype(np.int8)
        codes ^= signs
        codes -= signs
        return steps, codes.view("V32")


class Q4Blocks(Blocks):
    kind, size = "Q4_0", 18

    def rounded(self, bits: Array, magnitudes: Array, largest: Array) -> tuple[Array, Array]:
        values = self.widened(bits)
        inverses = 1 / (steps := self._first_largest(bits, values, largest) / -8)
        inverses[is_tiny := np.isinf(inverses)] = 0
        values *= self.spread(inverses)
        values += np.float32(8.5)
        codes = values.astype(np.uint8)
        if is_tiny.any():
            codes.reshape(*steps.shape, BLOCK)[is_tiny & (steps != 0)] = 0
        words = codes.reshape(-1).view(np.uint64)
        words -= words >> 4 & LOW_BITS  # 16 becomes 15
        words[:-2] |= words[2:] << 4
        return steps, codes.view("V16")[:, ::2]

    def _first_largest(self, bits: Array, values: Array, largest: Array) -> Array:
        """With its sign. A block's 32 flags are the bits of one word, since NumPy searches short rows slowly."""
        flags = (np.abs(values) == self.spread(largest), _signed(bits) < 0)
        is_largest, is_negative = (np.packbits(own.reshape(-1), bitorder="little").view("<u4") for own in flags)
        signs = (is_largest & -is_largest & is_negative != 0).astype(np.uint32) << 31
        found: Array = (largest.view(np.uint32) | signs.reshape(largest.shape)).view(np.float32)
        return found


def _signed(bits: Array) -> Array:
    return bits.view(f"<i{bits.itemsize}")


@dataclass(frozen=True)
class Unblocked(Operation):
    """The values, as the `gguf` package decodes them, so that a check shares no arithmetic with the writing."""

    blocks: Tensor
    kind: str

    is_elementwise = True
    scratch = 1

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.blocks, region[:-1])]

    def describe(self) -> list[Any]:
        return ["unblocked", self.kind, self.blocks.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        import gguf

        columns = region[-1]
        with np.errstate(all="ignore"):
            values = gguf.dequantize(inputs[0], gguf.GGMLQuantizationType[self.kind])
        out[...] = values[..., columns.start : columns.stop : columns.step].view(np.uint32)
