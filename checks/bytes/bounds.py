"""The quantisation check: each value that the output decodes to lies within its encoding's bound of the source's."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CheckFailedError
from ...tensors import DType, Region, Tensor, evaluate
from ...tensors.floats import Array
from ...tensors.operations.banded import Banded
from ...tensors.operations.stacked import entries
from ...transforms.encodings import Quantiser
from ..report import Check, QuantisationErrors
from .comparison import Comparer, Pair

SLACK = 1 + 1e-5  # for rounding in float32, which decodes the values and measures their errors


@dataclass(frozen=True)
class _Errors(Banded):
    """For each row of the matrix: the largest error, their sum, and the largest as a share of its bound."""

    decoded: Tensor
    quantiser: Quantiser

    @property
    def band(self) -> int:
        return self.block[0]

    @property
    def columns(self) -> int:
        return 3

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [self.rows_of(matrix, region) for matrix in (self.source, self.decoded)]

    def describe(self) -> list[Any]:
        return ["errors", self.block, self.source.describe(), self.decoded.describe()]

    def write_bands(self, inputs: Sequence[Array], out: Array) -> None:
        (bits, decoded), found = inputs, out.view(np.float32)
        for rows, _, largest in self.chunks(bits):
            values = self.widened(bits[rows])
            errors = values - decoded[rows].view(np.float32)
            np.abs(errors, out=errors)
            found[rows, 0], found[rows, 1] = errors.max(1), np.einsum("ij->i", errors)  # quicker than `sum`
            bounds = self.spread(self.quantiser.block_error(largest))
            if share := self.quantiser.relative_error:
                np.abs(values, out=values)
                values *= share
                bounds = np.maximum(values, bounds, out=values)
            errors /= bounds
            found[rows, 2] = errors.max(1)


def require_within(pairs: Sequence[Pair], quantiser: Quantiser, comparer: Comparer) -> QuantisationErrors:
    """The output's tensors are decoded to float32."""

    def bundles() -> Iterator[list[tuple[tuple[str, int], Tensor]]]:
        for name, *both in pairs:
            for source, decoded in zip(*(entries(own) if own.shape[2:] else [own] for own in both), strict=True):
                errors = _Errors(source, quantiser.block(source), name, decoded, quantiser)
                yield [((name, source.nbytes // source.shape[0]), errors.result(DType.F32))]

    largest = total = closest = 0.0
    with closing(evaluate(bundles(), comparer.read, comparer.memory)) as blocks:
        for (block,) in blocks:
            (name, row_size), (errors, sums, shares) = block.tag, block.bits.view(np.float32).T
            if not shares.max() <= SLACK:
                raise CheckFailedError(
                    f"The output is wrong in {name}: a value is off by {shares.max():.3g} times what "
                    f"{quantiser.name} allows."
                )
            largest, closest = max(largest, float(errors.max())), max(closest, float(shares.max()))
            total += float(sums.sum(dtype=np.float64))
            comparer.advance(len(errors) * row_size)
    return QuantisationErrors(largest=largest, total=total, closest=closest)


def summary(pairs: Sequence[Pair], quantiser: Quantiser, measured: Sequence[QuantisationErrors]) -> Check:
    largest, closest = max(own.largest for own in measured), max(own.closest for own in measured)
    mean = sum(own.total for own in measured) / max(1, sum(pair.expected.count for pair in pairs))
    detail = (
        f"{len(pairs)} tensors in {quantiser.name} decode to within its error bound: the largest error is "
        f"{largest:.3g} and the mean error {mean:.3g}, and no value uses more than {closest:.0%} of its bound"
    )
    return Check(name="quantisation", detail=detail)
