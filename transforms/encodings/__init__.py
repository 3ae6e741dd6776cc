"""Quantised layouts. Each is an `Encoding`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from ...model import Checkpoint
from ...storage import Storage
from ...tensors import DType, Operation, Tensor
from ...tensors.expressions import Shape
from ...tensors.floats import Array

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


class Quantiser(Encoding):
    """An encoding that --quantize writes. The checkpoint stays in plain floats, and the writer calls `encode`."""

    name: str  # as the option spells it
    dtype: ClassVar[DType | None] = None  # of the codes, if they are numbers by themselves
    relative_error: ClassVar[float] = 0  # a value may be off by this share of itself, where that is more

    @abstractmethod
    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the tensors as they are to be encoded, or stored if this does not cover them."""

    @abstractmethod
    def covers(self, name: str, tensor: Tensor) -> bool: ...

    @abstractmethod
    def encode(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        """The tensors to store."""

    @abstractmethod
    def block(self, matrix: Tensor) -> tuple[int, int]:
        """The rows and columns that share a scale."""

    @abstractmethod
    def block_error(self, largest: Array) -> Array:
        """By how much any value may be off in blocks of these largest magnitudes."""
