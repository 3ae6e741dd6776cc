"""Compares pairs of lazy tensors, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...storage import Range
from ...tensors import DType, Evaluated, Tensor, evaluate, reading_order
from ...tensors.finite import all_finite
from ...tensors.workspace import Array, Reader

MEASURED_AT_ONCE = 1 << 15


class Pair(NamedTuple):
    """Two tensors of one shape."""

    label: str
    expected: Tensor
    actual: Tensor


@dataclass
class Difference:
    """NaN or infinity against anything else counts as an infinite error."""

    pair: Pair
    first_at: tuple[int, ...]
    largest_at: tuple[int, ...]
    count: int = 0
    largest: float = 0.0
    is_cast: bool = True
    is_zeroed: bool = True

    def __str__(self) -> str:
        share = f"{self.count} of {self.pair.expected.count} values"
        return f"{share} differ, by up to {self.largest:.3g}, first at {[*self.first_at]}"


@dataclass(frozen=True)
class Comparer:
    """`advance` is told of the bytes compared, and may raise to stop. `announce` lets a server be read ahead."""

    read: Reader
    memory: int
    advance: Callable[[int], None] = lambda _size: None
    announce: Callable[[Iterable[Range]], None] = lambda _ranges: None

    def reads_of(self, pairs: Iterable[Pair]) -> Iterator[Range]:
        """In the order of `differences`."""
        return reading_order((both for _, *both in pairs), self.memory)

    def differences(
        self, pairs: Sequence[Pair], atol: float | None = None, non_finite: list[str] | None = None
    ) -> list[Difference]:
        """Bit by bit or, with `atol`, value by value, where NaN equals NaN and the dtypes may differ.

        `non_finite` gets the labels of the expected tensors that hold NaN or infinity.
        """
        found: dict[int, Difference] = {}
        done = [0] * len(pairs)
        bundles = ([(number, pair.expected), (number, pair.actual)] for number, pair in enumerate(pairs))
        with closing(evaluate(bundles, self.read, self.memory)) as blocks:
            for expected, actual in blocks:
                number, pair = expected.tag, pairs[expected.tag]
                if pair.expected.dtype != pair.actual.dtype or not _same_bytes(expected.data, actual.data):
                    for start, first, second in _stretches(expected, actual):
                        if difference := _measure(pair, done[number] + start, first, second, atol, found.get(number)):
                            found[number] = difference
                if (
                    non_finite is not None
                    and non_finite[-1:] != [pair.label]
                    and not all_finite(expected.bits, pair.expected.dtype)
                ):
                    non_finite.append(pair.label)
                done[number] += expected.bits.size
                self.advance(expected.bits.nbytes)
        return list(found.values())

    def non_finite(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """The names of those that hold NaN or infinity."""
        return [*dict.fromkeys(b.tag for b in self.blocks(tensors) if not all_finite(b.bits, b.piece.dtype))]

    def blocks(self, tensors: Mapping[str, Tensor]) -> Iterator[Evaluated[str]]:
        with closing(evaluate(([item] for item in tensors.items()), self.read, self.memory)) as blocks:
            for (block,) in blocks:
                yield block
                self.advance(block.bits.nbytes)

    def values(self, tensor: Tensor) -> Array:
        """All of a small tensor, flat."""
        with closing(evaluate([[(None, tensor)]], self.read, self.memory)) as blocks:
            return np.concatenate([block.bits.flatten() for (block,) in blocks]).view(tensor.dtype.numpy)

    def largest_magnitude(self, tensor: Tensor) -> float:
        """Of the finite values."""
        largest = 0.0
        with closing(evaluate([[(None, tensor)]], self.read, self.memory)) as blocks, np.errstate(all="ignore"):
            for (block,) in blocks:
                values = np.abs(block.bits.view(tensor.dtype.numpy))
                largest = max(largest, float(np.max(values, where=np.isfinite(values), initial=0)))
        return largest


def _same_bytes(first: memoryview, second: memoryview) -> bool:
    """Eight at a time."""
    words = len(first) // 8
    equal = np.array_equal(np.frombuffer(first, np.uint64, words), np.frombuffer(second, np.uint64, words))
    return equal and first[8 * words :] == second[8 * words :]


def _stretches(expected: Evaluated[int], actual: Evaluated[int]) -> Iterator[tuple[int, Array, Array]]:
    first, second = (block.bits.reshape(-1).view(block.piece.dtype.numpy) for block in (expected, actual))
    for start in range(0, len(first), MEASURED_AT_ONCE):
        yield start, first[start : start + MEASURED_AT_ONCE], second[start : start + MEASURED_AT_ONCE]


def _measure(
    pair: Pair, offset: int, first: Array, second: Array, atol: float | None, so_far: Difference | None
) -> Difference | None:
    with np.errstate(all="ignore"):
        wide = np.complex128 if DType.C64 in (pair.expected.dtype, pair.actual.dtype) else np.float64
        ours, theirs = first.astype(wide), second.astype(wide)
        errors = np.abs(ours - theirs)
        if not np.isfinite(errors.max()):
            errors = np.where(_same(ours, theirs), 0, np.where(np.isnan(errors), np.inf, errors))
        if atol is None or (not atol and first.dtype == second.dtype and first.dtype.kind in "iu"):
            unequal = first.view(pair.expected.dtype.bits) != second.view(pair.actual.dtype.bits)
        else:
            unequal = errors > atol
        if not unequal.any():
            return None

        def place(position: np.intp) -> tuple[int, ...]:
            return tuple(map(int, np.unravel_index(offset + int(position), pair.expected.shape)))

        found = so_far or Difference(pair, place(unequal.argmax()), place(unequal.argmax()))
        found.count += int(np.count_nonzero(unequal))
        if (largest := float(errors.max())) > found.largest:
            found.largest, found.largest_at = largest, place(errors.argmax())
        found.is_zeroed = found.is_zeroed and not theirs[unequal].any()
        found.is_cast = found.is_cast and _is_cast(pair, ours, theirs)
    return found


def _same(first: Array, second: Array) -> Array:
    same: Array = (first == second) | (np.isnan(first) & np.isnan(second))
    return same


def _is_cast(pair: Pair, first: Array, second: Array) -> bool:
    """Whether rounding one side to the other's dtype gives the other."""
    dtypes = pair.expected.dtype, pair.actual.dtype
    if dtypes[0] == dtypes[1] or not all(dtype.is_plain_float for dtype in dtypes):
        return False
    sides = (first, second, dtypes[1]), (second, first, dtypes[0])
    return any(_same(wide.astype(dtype.numpy).astype(np.float64), narrow).all() for wide, narrow, dtype in sides)
