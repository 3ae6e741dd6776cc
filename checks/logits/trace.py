"""What a forward pass gave after each layer, and how far two such passes lie apart."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

LOGITS = "logits"
MASKED = 1e30  # models rule a token out with a logit at the edge of the range

Array = NDArray[Any]


class Trace:
    """States of shape [sequence, ...], by the module that gave them, in the order of the pass.

    They wait on disk, so that memory does not grow with the number of layers.
    """

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self.files: dict[str, Path] = {}

    def __getitem__(self, name: str) -> Array:
        state: Array = np.load(self.files[name])
        return state

    def __setitem__(self, name: str, state: Array) -> None:
        self.files[name] = self._folder / f"{len(self.files)}.npy"
        np.save(self.files[name], state)

    def errors(self, reference: "Trace", *, forgiving: bool = False) -> dict[str, float]:
        """For each state that both have. `forgiving` counts the median sequence in place of the worst."""
        summarise = np.median if forgiving else np.max
        shared = (name for name in reference.files if name in self.files)
        return {name: float(summarise(_errors_by_sequence(self[name], reference[name]))) for name in shared}

    def first_with_nan(self) -> str | None:
        return next((name for name in self.files if np.isnan(self[name]).any()), None)


def title_of(name: str) -> str:
    number = name.rpartition(".")[2]
    return f"layer {number} ({name})" if number.isdecimal() else "the logits" if name == LOGITS else name


def _errors_by_sequence(actual: Array, reference: Array) -> list[float]:
    """The worst token's distance, relative to its own length. A token with huge activations then hides no other."""
    if actual.shape != reference.shape:
        return [np.inf]
    errors = []
    with np.errstate(all="ignore"):
        for ours, theirs in zip(np.atleast_2d(actual), np.atleast_2d(reference), strict=True):
            distance = _length(np.where(ours == theirs, 0, ours - theirs))
            size = _length(np.where(np.abs(theirs) < MASKED, theirs, 0))
            relative = np.where(distance == 0, 0, distance / size)
            errors.append(float(np.nan_to_num(relative, nan=np.inf, posinf=np.inf).max(initial=0)))
    return errors


def _length(vectors: Array) -> Array:
    lengths: Array = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))
    return lengths
