"""Tensors whose values are worked out. A new kind is a subclass of `Operation`, in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .expressions import Shape, Tensor

Region = tuple[range, ...]  # the positions wanted on each axis of an operation's whole result


class Operation(ABC):
    """Immutable data that can give any region of one tensor.

    A value must depend on its position alone, never on the region that it is asked for with: that is what makes the
    output the same under every --memory and layout. So sum over whole rows, in an order that their number does not
    change (a BLAS product does not promise that), and derive random values from the position.
    """

    __slots__ = ()

    scratch: ClassVar[int] = 0  # bytes that it allocates per value of its region or its largest input
    is_elementwise: ClassVar[bool] = False  # one value needs few inputs, so they can be read with the rest of a block
    rows_share_inputs: ClassVar[bool] = (
        False  # every row needs the same large input, which no cut by rows makes smaller
    )

    @property
    def band(self) -> int:
        """Unless 0, it works on so many whole rows at once, and the evaluator cuts it only between those."""
        return 0

    def inputs(self, region: Region) -> Sequence[Tensor]:
        """The parts of other tensors that this region needs. Only these are downloaded and read."""
        return ()

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """An array that broadcasts to the region. It is rounded once, to the dtype of the tensor."""
        raise NotImplementedError

    def write(self, region: Region, inputs: Sequence[NDArray[Any]], dtype: DType, out: NDArray[Any]) -> None:
        """From the inputs' bits to the region's. Where speed matters, override this in place of `values`."""
        typed = [bits.view(item.dtype.numpy) for item, bits in zip(self.inputs(region), inputs, strict=True)]
        np.copyto(out.view(dtype.numpy), self.values(region, typed), casting="unsafe")

    @abstractmethod
    def describe(self) -> list[Any]:
        """A name, and all that the values depend on, as JSON. Change the name when the arithmetic changes."""


@dataclass(frozen=True)
class Computed(Tensor):
    """A region of an operation's result. `axes` are the region's axes that it shows, in their order."""

    dtype: DType
    shape: Shape
    operation: Operation
    region: Region
    axes: Shape

    def children(self) -> Sequence[Tensor]:
        return self.operation.inputs(self.region) if self.count else ()

    def describe(self) -> list[Any]:
        region = [(positions.start, len(positions), positions.step) for positions in self.region]
        return ["computed", self.dtype.name, self.operation.describe(), region, self.axes]

    def write(self, inputs: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
        """From the bits of `children` to this tensor's."""
        hidden = [axis for axis in range(len(self.region)) if axis not in self.axes]
        order = [*self.axes, *hidden]
        in_region_order = out[(..., *[None] * len(hidden))].transpose(sorted(range(len(order)), key=order.__getitem__))
        self.operation.write(self.region, inputs, self.dtype, in_region_order)

    def first_value(self) -> "Computed":
        """The least that is worth computing alone. What it needs is not charged to a block."""
        cut = self.axes[:-1] if self.operation.rows_share_inputs else range(len(self.region))
        region = tuple(positions[:1] if axis in cut else positions for axis, positions in enumerate(self.region))
        return self._showing(region, self.axes)

    def _slice(self, axis: int, picked: range) -> Tensor:
        region = list(self.region)
        region[self.axes[axis]] = region[self.axes[axis]][picked.start : picked.stop : picked.step]
        return self._showing(tuple(region), self.axes)

    def _keep_axes(self, axes: Shape) -> Tensor:
        return self._showing(self.region, tuple(self.axes[axis] for axis in axes))

    def _showing(self, region: Region, axes: Shape) -> "Computed":
        return Computed(self.dtype, tuple([len(region[axis]) for axis in axes]), self.operation, region, axes)


def computed(operation: Operation, dtype: DType, shape: Shape) -> Tensor:
    """The whole result of an operation. It can be sliced, joined, permuted and cast like any other tensor."""
    return Computed(dtype, shape, operation, tuple(map(range, shape)), tuple(range(len(shape))))


Compute = Callable[[Operation, DType, Shape], Tensor]  # `computed`, or a stand-in that does the arithmetic another way


def within(tensor: Tensor, region: Region) -> Tensor:
    """The tensor at a region's positions. Axes beyond those of the region stay whole."""
    for axis, positions in enumerate(region):
        if len(positions) != tensor.shape[axis]:
            tensor = tensor.slice(axis, positions[0], positions[-1] + 1, positions.step)
    return tensor
