"""The order in which `evaluate` will read its sources, so that a server can be read ahead of it."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from ..storage import Range, merge_ranges
from .evaluator import cut
from .expressions import Tensor

STEPS_PER_MEMORY = 64
SMALLEST_STEP = 64 << 10


def reading_order(bundles: Iterable[Iterable[Tensor]], memory: int) -> Iterator[Range]:
    """For `Storage.fetch`, which has nothing to do for local files. The tensors of a bundle take turns."""
    step = max(SMALLEST_STEP, memory // STEPS_PER_MEMORY)
    for bundle in bundles:
        tagged = [(None, tensor) for tensor in bundle]
        if not all(span.file.location.startswith("/") for _, tensor in tagged for span in tensor.ranges()):
            for pieces, _ in cut(tagged, step, attrgetter("nbytes")):
                yield from merge_ranges(span for _, piece in pieces for span in piece.ranges())
