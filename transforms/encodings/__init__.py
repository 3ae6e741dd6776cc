"""Quantised layouts."""

from collections.abc import Callable

from ...tensors import DType, Tensor

DTypeOf = Callable[[str, Tensor], DType]  # what a decoded tensor becomes
