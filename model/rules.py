"""A rule says how some parts of a block lie in one stored tensor. It runs both ways."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..tensors import Tensor, concatenate, interleave
from ..tensors.expressions import Shape
from ..tensors.operations.shifted import shifted
from ..tensors.operations.stacked import entries, stack
from .blocks.base import Block


class Step:
    """A change to the joined parts, and its inverse. `axis` is that of their rows."""

    def shape(self, shape: Shape, axis: int) -> Shape:
        return shape

    def apply(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        raise NotImplementedError

    def undo(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return self.apply(tensor, axis, block)


@dataclass(frozen=True)
class Transposed(Step):
    """Matrices are stored [in, out]."""

    def shape(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], *shape[axis:][::-1])

    def apply(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return tensor.permute(self.shape(tuple(range(len(tensor.shape))), axis))


@dataclass(frozen=True)
class AsRow(Step):
    """A vector is stored as a matrix of one row."""

    def shape(self, shape: Shape, axis: int) -> Shape:
        return (1, *shape)

    def apply(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return stack([tensor])

    def undo(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return entries(tensor)[0]


@dataclass(frozen=True)
class Offset(Step):
    by: int

    def apply(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return shifted(tensor, self.by)

    def undo(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        return shifted(tensor, -self.by)


@dataclass(frozen=True)
class Alternating(Step):
    """The rows of two halves take turns: within each run of `within` rows, a field of the block, or else over all."""

    within: str | None = None

    def apply(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        size = self._size(tensor, axis, block)
        return _reordered(tensor, axis, [row // 2 + row % 2 * size // 2 for row in range(size)])

    def undo(self, tensor: Tensor, axis: int, block: Block) -> Tensor:
        size = self._size(tensor, axis, block)
        if not self.within:
            return concatenate([tensor.slice(axis, first, size, 2) for first in (0, 1)], axis)
        return _reordered(tensor, axis, [*range(0, size, 2), *range(1, size, 2)])

    def _size(self, tensor: Tensor, axis: int, block: Block) -> int:
        return int(getattr(block, self.within)) if self.within else tensor.shape[axis]


def _reordered(tensor: Tensor, axis: int, order: list[int]) -> Tensor:
    return tensor.take(axis, [run + row for run in range(0, tensor.shape[axis], len(order)) for row in order])


TRANSPOSED = Transposed()
ROTARY_PAIRS = Alternating("head_dim")  # Meta rotates row 2i with 2i + 1, and Hugging Face i with i + d/2


@dataclass(frozen=True)
class Rule:
    """The tensor `name` holds the rows of those of `parts` that the block in the slot `block` has.

    In `name`, `{parameter}` stands for `weight` or `bias`, and `{suffix}` for nothing or `_bias`. `{layer}` and
    `{expert}` are numbers, and `{after}` is the layer counted on from the language model's last. `{block}` counts
    the blocks of all prediction layers, and `{last_block}` is the last of this one.
    `by` is a number or a field of the block: each part is cut into so many groups, and the groups take turns.
    A rule that is `stacked` holds all experts, on a first axis.
    """

    block: str
    name: str
    parts: tuple[str, ...]
    by: str | int | None = None
    stacked: bool = False
    steps: tuple[Step, ...] = ()

    def shape(self, parts: Sequence[Shape], experts: int) -> Shape:
        shape = parts[0] if len(parts) == 1 else (sum(part[0] for part in parts), *parts[0][1:])
        shape = (experts, *shape) if self.stacked else shape
        for step in self.steps:
            shape = step.shape(shape, int(self.stacked))
        return shape

    def fuse(self, members: Sequence[Sequence[Tensor]], block: Block) -> Tensor:
        """From the parts of each expert, or of the one member that any other rule has."""
        joined = [join(parts, self._groups(block)) for parts in members]
        tensor = stack(joined) if self.stacked else joined[0]
        for step in self.steps:
            tensor = step.apply(tensor, int(self.stacked), block)
        return tensor

    def separate(self, tensor: Tensor, parts: Sequence[Shape], block: Block) -> list[list[Tensor]]:
        for step in reversed(self.steps):
            tensor = step.undo(tensor, int(self.stacked), block)
        members = entries(tensor) if self.stacked else [tensor]
        if len(parts) == 1:
            return [[member] for member in members]
        return [take_apart(member, [part[0] for part in parts], self._groups(block)) for member in members]

    def _groups(self, block: Block) -> int:
        return int(getattr(block, self.by)) if isinstance(self.by, str) else self.by or 1


def join(parts: Sequence[Tensor], groups: int) -> Tensor:
    return interleave(parts, 0, groups) if len(parts) > 1 else parts[0]


def take_apart(joined: Tensor, rows: Sequence[int], groups: int) -> list[Tensor]:
    blocks, parts, start = joined.split(0, groups), [], 0
    for count in rows:
        stop = start + count // groups
        parts.append(concatenate([block.slice(0, start, stop) for block in blocks]))
        start = stop
    return parts


def modules(block: str, prefix: str = "", /, **names: str) -> list[Rule]:
    """A rule for each part that is a module's `weight`, and perhaps its `bias`."""
    return [Rule(block, f"{prefix}{name}.{{parameter}}", (part,)) for part, name in names.items()]


def plain(block: str, prefix: str = "", /, **names: str) -> list[Rule]:
    """A rule for each part that has just this name."""
    return [Rule(block, prefix + name, (part,)) for part, name in names.items()]


def fused(block: str, module: str, *parts: str, by: str | int | None = None) -> Rule:
    return Rule(block, f"{module}.{{parameter}}", parts, by)


def under(prefix: str, rules: Iterable[Rule]) -> list[Rule]:
    return [replace(rule, name=prefix + rule.name) for rule in rules]
