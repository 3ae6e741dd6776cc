"""A norm's gain plus or minus 1, rounded to its own dtype as torch does it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..computed import Computed, Operation, Region, computed, within
from ..expressions import Cast, Tensor, cast


@dataclass(frozen=True)
class Shift(Operation):
    source: Tensor
    by: int
    is_elementwise = True
    scratch = 16

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.source, region)]

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        wide = np.float64 if self.source.dtype.itemsize == 8 else np.float32
        gains: NDArray[Any] = np.asarray(inputs[0], wide) + self.by
        return gains

    def describe(self) -> list[Any]:
        return ["shifted", self.by, self.source.describe()]


def shift_of(tensor: Tensor) -> Shift | None:
    operation = tensor.operation if isinstance(tensor, Computed) else None
    return operation if isinstance(operation, Shift) and operation.source.shape == tensor.shape else None


def shifted(tensor: Tensor, by: int) -> Tensor:
    """A shift there and back is none, although rounding twice would change small gains."""
    if (earlier := shift_of(tensor.source if isinstance(tensor, Cast) else tensor)) and earlier.by == -by:
        return cast(earlier.source, tensor.dtype, getattr(tensor, "name", ""))
    return computed(Shift(tensor, by), tensor.dtype, tensor.shape)
