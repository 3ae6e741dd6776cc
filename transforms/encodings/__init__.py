"""Quantised layouts. Each is an `Encoding`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from ...storage import Storage
from ...tensors import DType, Operation, Tensor
from ...tensors.expressions import Shape

DTypeOf = Callable[[str, Tensor], DType]  # what a decoded tensor becomes
Tensors = Mapping[str, Tensor]


class Decoded(NamedTuple):
    """The weight `name`, as `operation` works it out. `companions` are the further tensors that it uses up.

    `axes` is the order in which the plain model has the operation's axes, if that is another.
    """

    name: str
    operation: Operation
    shape: Shape
    companions: tuple[str, ...] = ()
    axes: Shape | None = None


class Encoding(ABC):
    """How weights lie in stored tensors."""

    title: ClassVar[str]

    @abstractmethod
    def decode(self, name: str, stored: Tensors, storage: Storage) -> Decoded | None:
        """None unless the tensor `name` holds this encoding's codes. Refuses companions that do not fit them."""
