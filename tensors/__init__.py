"""Lazy tensors over byte ranges of files, and the one evaluator that turns them into bytes."""

from .dtypes import DType
from .evaluator import Block, evaluate
from .expressions import Stored, Tensor, Zeros, cast, concatenate, interleave, pad, whole_file

__all__ = [
    "Block",
    "DType",
    "Stored",
    "Tensor",
    "Zeros",
    "cast",
    "concatenate",
    "evaluate",
    "interleave",
    "pad",
    "whole_file",
]
