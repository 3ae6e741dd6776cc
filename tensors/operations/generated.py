"""Values that come from no file: a constant, seeded noise, and small tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..computed import Operation, Region, computed
from ..dtypes import DType
from ..expressions import Shape, Tensor, dense_strides


@dataclass(frozen=True)
class Constant(Operation):
    value: float
    dtype: DType

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        value = np.array(self.value)
        narrow = self.dtype.is_fp8 or self.dtype in (DType.F16, DType.BF16)
        return (value.astype(np.float32) if narrow else value).astype(self.dtype.numpy)  # torch rounds twice too

    def describe(self) -> list[Any]:
        return ["constant", self.value]


@dataclass(frozen=True)
class Uniform(Operation):
    """Each value is a hash of the seed and its position, spread evenly over `centre` plus or minus `reach`."""

    seed: str
    shape: Shape
    centre: float
    reach: float

    scratch = 8

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        first_key, second_key = divmod(xxhash.xxh3_64_intdigest(self.seed.encode()), 1 << 32)
        bits = np.array([first_key], np.uint32)
        for positions, stride in zip(region, dense_strides(self.shape), strict=True):
            steps = np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64)
            steps *= stride * 0x9E3779B1 % (1 << 32)
            bits = np.add.outer(bits, steps.astype(np.uint32))
        spare = np.empty_like(bits)
        for shift, key, multiplier in ((16, second_key, 0x21F0AAAD), (15, 0, 0x735A2D97)):
            bits ^= np.right_shift(bits, shift, out=spare)
            bits += key
            bits *= multiplier
        values = spare.view(np.float32)
        np.copyto(values, bits.view(np.int32), casting="unsafe")
        values *= np.float32(self.reach / 2**31)
        values += np.float32(self.centre)
        return values.reshape(bits.shape[1:])

    def describe(self) -> list[Any]:
        return ["uniform", self.seed, self.shape, self.centre, self.reach]


@dataclass(frozen=True)
class Given(Operation):
    content: bytes
    dtype: DType
    shape: Shape

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        whole = np.frombuffer(self.content, self.dtype.numpy).reshape(self.shape)
        return np.asarray(whole[tuple(slice(item.start, item.stop, item.step) for item in region)])

    def describe(self) -> list[Any]:
        return ["given", self.shape, xxhash.xxh3_128_hexdigest(self.content)]


def given(content: bytes, dtype: DType, shape: Shape) -> Tensor:
    return computed(Given(content, dtype, shape), dtype, shape)


def constant(value: float, dtype: DType, shape: Shape) -> Tensor:
    return computed(Constant(value, dtype), dtype, shape)


def uniform(seed: str, centre: float, reach: float, dtype: DType, shape: Shape) -> Tensor:
    return computed(Uniform(seed, shape, centre, reach), dtype, shape)
