"""Compares pairs of lazy tensors bit by bit, in bounded memory."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..tensors import Block, Tensor, evaluate
from ..tensors.workspace import Reader

MEASURED_AT_ONCE = 1 << 14


class Pair(NamedTuple):
    """Two tensors of one dtype and shape."""

    label: str
    expected: Tensor
    actual: Tensor


@dataclass
class Difference:
    pair: Pair
    first_at: tuple[int, ...]
    count: int = 0
    largest: float = 0.0

    def __str__(self) -> str:
        share = f"{self.count} of {self.pair.expected.count} values"
        return f"{share} differ, by up to {self.largest:.3g}, first at {[*self.first_at]}"


@dataclass(frozen=True)
class Comparer:
    """`advance` is told of the bytes compared, and may raise to stop."""

    read: Reader
    memory: int
    advance: Callable[[int], None] = lambda _size: None

    def differences(self, pairs: Sequence[Pair]) -> list[Difference]:
        found: dict[int, Difference] = {}
        done = [0] * len(pairs)
        bundles = ([(number, pair.expected), (number, pair.actual)] for number, pair in enumerate(pairs))
        with closing(evaluate(bundles, self.read, self.memory)) as blocks:
            for expected, actual in blocks:
                number = expected.tag
                unequal = expected.bits != actual.bits
                if unequal.any():
                    first = np.unravel_index(done[number] + int(unequal.argmax()), pairs[number].expected.shape)
                    difference = found.setdefault(number, Difference(pairs[number], tuple(map(int, first))))
                    difference.count += int(np.count_nonzero(unequal))
                    difference.largest = max(difference.largest, _largest_error(expected, actual))
                done[number] += expected.bits.size
                self.advance(expected.bits.nbytes)
        return list(found.values())

    def largest_magnitude(self, tensor: Tensor) -> float:
        """Of the finite values."""
        largest = 0.0
        with closing(evaluate([[(None, tensor)]], self.read, self.memory)) as blocks, np.errstate(all="ignore"):
            for (block,) in blocks:
                values = np.abs(block.bits.view(tensor.dtype.numpy))
                largest = max(largest, float(np.max(values, where=np.isfinite(values), initial=0)))
        return largest


def _largest_error(expected: Block[int], actual: Block[int]) -> float:
    """NaN against anything else counts as infinite."""
    dtype, largest = expected.piece.dtype.numpy, 0.0
    wide = np.complex128 if dtype.kind == "c" else np.float64
    for start in range(0, expected.bits.size, MEASURED_AT_ONCE):
        first, second = (block.bits.reshape(-1)[start : start + MEASURED_AT_ONCE] for block in (expected, actual))
        unequal = first != second
        with np.errstate(all="ignore"):
            errors = np.abs(first[unequal].view(dtype).astype(wide) - second[unequal].view(dtype).astype(wide))
        largest = max(largest, float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)))
    return largest
