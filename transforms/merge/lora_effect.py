"""What an adapter's values show before any weight moves: NaN, no change at all, or a change that rounding undoes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import BadInputError, some
from ...hazards import Hazard
from ...model.masks import may_be_infinite
from ...storage import Storage
from ...tensors import DType, Evaluated, Tensor, cast, evaluate
from ...tensors.finite import all_finite
from ...tensors.floats import Array, narrow, widen
from .adapter import Adapter, Update

LARGEST_SEARCHED = 64_000_000  # a saved embedding is searched with the output, and so is downloaded once
MATRICES_SAMPLED = 16
VALUES_SAMPLED = 1 << 15
LEAST_KEPT = 0.5  # of the sum of the update's squares


class Change(NamedTuple):
    """`base + scale * left @ right`, which DoRA then scales to `magnitudes`, is rounded to `dtype`."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    magnitudes: Tensor | None
    dtype: DType


class Replacement(NamedTuple):
    old: Tensor
    new: Tensor


@dataclass(frozen=True)
class Examiner:
    storage: Storage
    memory: int

    def hazards(self, adapter: Adapter, changes: Sequence[Change], replacements: Sequence[Replacement]) -> list[Hazard]:
        """An adapter that is not finite is refused outright."""
        nonzero = self._nonzero_tensors(adapter)
        if changes and not any(change.scale for change in changes):
            cause = (
                "The adapter's lora_alpha is 0, so its factors change nothing. Set the value that it was trained with."
            )
        elif not any(_acts(update, nonzero) for update in adapter.updates):
            if any(map(self._differs, replacements)):
                return []
            cause = (
                "The adapter changes nothing: each lora_B is zero, as before training. "
                "Check that it was saved after training, with its weights gathered."
            )
        elif (kept := self._share_kept(changes)) < LEAST_KEPT:
            dtypes = some(sorted({str(change.dtype) for change in changes if change.dtype != DType.F32}))
            cause = (
                f"The adapter's update is too small for {dtypes}: about {1 - kept:.0%} of it would be rounded away. "
                "Keep it with --dtype fp32, and load the output in float32."
            )
        else:
            return []
        return [Hazard("idle-adapter", cause)]

    def _nonzero_tensors(self, adapter: Adapter) -> set[Tensor]:
        tensors = {name: tensor for name, tensor in adapter.tensors.items() if tensor.nbytes <= LARGEST_SEARCHED}
        nonzero, spoiled = {name for name in adapter.tensors if name not in tensors}, set()
        for (block,) in self._blocks([{name: tensor} for name, tensor in tensors.items()]):
            if not all_finite(block.bits, block.piece.dtype) and not may_be_infinite(block.tag, tensors[block.tag]):
                spoiled.add(block.tag)
            if block.tag not in nonzero and (block.bits << 1).any():  # without the sign bit
                nonzero.add(block.tag)
        if spoiled:
            raise BadInputError(
                f"The adapter holds NaN or infinity in {some(sorted(spoiled))}, as after training diverged. "
                "Give an earlier checkpoint of it as --lora."
            )
        return {adapter.tensors[name] for name in nonzero}

    def _differs(self, replacement: Replacement) -> bool:
        if replacement.old.shape != replacement.new.shape:
            return True
        pair = {
            side: cast(tensor, DType.F32, side) if tensor.dtype.is_plain_float else tensor
            for side, tensor in replacement._asdict().items()
        }
        return any((old.bits != new.bits).any() for old, new in self._blocks([pair], is_fetched=False))

    def _share_kept(self, changes: Sequence[Change]) -> float:
        """The share of the update that falls on values which end up otherwise than they would without it."""
        rounded = [change for change in changes if change.dtype != DType.F32]
        kept = whole = 0.0
        for at in np.unique(np.linspace(0, len(rounded) - 1, min(len(rounded), MATRICES_SAMPLED), dtype=int)):
            change = rounded[at]
            with np.errstate(all="ignore"):
                base, exact = self._sample(change)
                squares = np.square(exact - base)
                moves = narrow(exact.astype(np.float32), change.dtype) != narrow(base, change.dtype)
            kept, whole = kept + squares[moves].sum(), whole + squares.sum()
        return kept / whole if 0 < whole < np.inf else 1.0

    def _sample(self, change: Change) -> tuple[Array, Array]:
        """The first rows of a matrix, before and after."""
        rows = min(change.base.shape[0], max(1, VALUES_SAMPLED // change.base.shape[1]))
        base, left = (self._values(tensor.slice(0, 0, rows)) for tensor in (change.base, change.left))
        exact = base + change.scale * (left.astype(np.float64) @ self._values(change.right))
        if change.magnitudes:
            exact *= (self._values(change.magnitudes.slice(0, 0, rows)) / np.linalg.norm(exact, axis=1))[:, None]
        return base, exact

    def _values(self, tensor: Tensor) -> Array:
        parts = [widen(block.bits, tensor.dtype).ravel() for (block,) in self._blocks([{"": tensor}])]
        return np.concatenate(parts).reshape(tensor.shape)

    def _blocks(
        self, bundles: list[Mapping[str, Tensor]], *, is_fetched: bool = True
    ) -> Iterator[list[Evaluated[str]]]:
        if is_fetched:
            self.storage.fetch(span for bundle in bundles for tensor in bundle.values() for span in tensor.ranges())
        with closing(
            evaluate(([*bundle.items()] for bundle in bundles), self.storage.read_into, self.memory)
        ) as blocks:
            yield from blocks


def _acts(update: Update, nonzero: set[Tensor]) -> bool:
    return {update.down, update.up} <= nonzero or update.bias in nonzero
