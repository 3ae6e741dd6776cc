"""Lazy tensors over byte ranges of files, and the one evaluator that turns them into bytes."""

from .computed import Operation, Region, computed, within
from .dtypes import DType
from .evaluator import Evaluated, evaluate
from .expressions import Stored, Tensor, Zeros, cast, concatenate, interleave, pad, whole_file
from .reading_order import reading_order

__all__ = [
    "DType",
    "Evaluated",
    "Operation",
    "Region",
    "Stored",
    "Tensor",
    "Zeros",
    "cast",
    "computed",
    "concatenate",
    "evaluate",
    "interleave",
    "pad",
    "reading_order",
    "whole_file",
    "within",
]
