"""The two orders of a head's query and key rows. Hugging Face rotates row i with i + d/2, and Meta 2i with 2i + 1."""

from dataclasses import dataclass

from ..tensors import Tensor
from .naming import Rule


def to_pairs(rows: Tensor, head_dim: int) -> Tensor:
    """From Hugging Face's order to Meta's."""
    return _within_heads(rows, [row // 2 + row % 2 * head_dim // 2 for row in range(head_dim)])


def to_halves(rows: Tensor, head_dim: int) -> Tensor:
    """From Meta's order to Hugging Face's."""
    return _within_heads(rows, [*range(0, head_dim, 2), *range(1, head_dim, 2)])


@dataclass(frozen=True)
class PairedRule(Rule):
    """For queries or keys that are stored in Meta's order."""

    head_dim: int = 0

    def fuse(self, parts: list[Tensor]) -> Tensor:
        return to_pairs(super().fuse(parts), self.head_dim)

    def separate(self, fused: Tensor, rows: list[int]) -> list[Tensor]:
        return super().separate(to_halves(fused, self.head_dim), rows)


def _within_heads(rows: Tensor, order: list[int]) -> Tensor:
    return rows.take(0, [head + row for head in range(0, rows.shape[0], len(order)) for row in order])
