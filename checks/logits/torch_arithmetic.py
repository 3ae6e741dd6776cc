"""Dequantising and merging done again by torch, for the model that an output is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...tensors import DType, Operation, Region, Tensor, computed
from ...tensors.expressions import Shape
from ...tensors.floats import Array
from ...tensors.operations.low_rank import Merged, Rescaled, RowLengths, Shifted
from ...tensors.operations.nibbles import Nibbles
from ...tensors.operations.scaled import Scaled

SLACK = 2.0**-20  # of the largest term in a sum: some steps of float32


def by_torch(operation: Operation, dtype: DType, shape: Shape) -> Tensor:
    twin = _Dequantised(operation) if isinstance(operation, Scaled | Nibbles) else _Confirmed(operation)
    return computed(twin, dtype, shape)


@dataclass(frozen=True)
class _Dequantised(Operation):
    """Has to give the same bits."""

    ours: Scaled | Nibbles

    scratch = 4

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return self.ours.inputs(region)

    def describe(self) -> list[Any]:
        return ["by torch", self.ours.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        if isinstance(ours := self.ours, Scaled):
            weight, sizes = _torch(inputs[0], ours.weight.dtype), ours.blocks
        else:
            weight, sizes = _unpacked(ours, region, inputs[0]), (*[1] * len(region[1:]), ours.group)
        scale = _torch(inputs[1], ours.scale.dtype)
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
        scale = scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))
        for axis, (positions, block) in enumerate(zip(region, sizes, strict=True)):
            blocks = torch.arange(positions.start, positions.stop, positions.step) // block
            scale = scale.index_select(axis, blocks - blocks[0])
        out[...] = _bits(weight.float() * scale, dtype)


def _unpacked(ours: Nibbles, region: Region, packed: Array) -> torch.Tensor:
    pairs, columns = _torch(packed, ours.packed.dtype).view(torch.uint8).flatten(len(region) - 1), region[-1]
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    codes = codes[..., columns.start % ours.per_entry :: columns.step][..., : len(columns)].float()
    if ours.code == "int4":
        return codes - 8
    exponent, mantissa = codes % 8 // 2, codes % 2 / 2
    return torch.where(codes < 8, 1, -1) * torch.where(exponent > 0, (1 + mantissa) * 2 ** (exponent - 1), mantissa)


@dataclass(frozen=True)
class _Confirmed(Operation):
    """Works in float64. Our value stands where it is a rounding of that result, and torch's elsewhere.

    Two right merges can round a few values to different sides, which in 16 bits moves the logits beyond the tolerance.
    """

    ours: Operation

    scratch = 8
    rows_share_inputs = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return self.ours.inputs(region)

    def describe(self) -> list[Any]:
        return ["by torch", self.ours.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        values = [_torch(bits, item.dtype).double() for item, bits in zip(self.inputs(region), inputs, strict=True)]
        exact, reach = _exactly(self.ours, values)
        self.ours.write(region, inputs, dtype, out)
        ours = _torch(out, dtype)
        low, high = ((exact + side * SLACK * reach).to(ours.dtype) for side in (-1, 1))
        out[...] = _bits(torch.where((low <= ours) & (ours <= high), ours, exact.to(ours.dtype)), dtype)


def _exactly(operation: Operation, values: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and a bound on the terms that were summed for it."""
    match operation, values:
        case Merged(scale=scale), [base, left, right]:
            terms = left.norm(dim=1, keepdim=True) * right.norm(dim=0, keepdim=True) * len(right) ** 0.5
            return base + scale * (left @ right), base.abs() + abs(scale) * terms
        case Shifted(scale=scale), [base, shift]:
            return base + scale * shift, base.abs() + (scale * shift).abs()
        case RowLengths(), [matrix]:
            result = matrix.norm(dim=1)
        case Rescaled(), [matrix, magnitudes, lengths]:
            result = matrix * magnitudes[:, None] / lengths[:, None]
        case _:
            raise TypeError(f"torch has no twin of {type(operation).__name__}")
    return result, result.abs()


def _torch(bits: Array, dtype: DType) -> torch.Tensor:
    signed = np.array(bits, order="C").view(f"<i{dtype.itemsize}")
    return torch.from_numpy(signed).view(getattr(torch, dtype.torch_name))


def _bits(values: torch.Tensor, dtype: DType) -> Array:
    signed = torch.int16 if dtype.itemsize == 2 else torch.int32
    return values.to(getattr(torch, dtype.torch_name)).view(signed).numpy().view(dtype.bits)
