"""Symmetric INT4 in compressed-tensors' packing, as Kimi K2 is published: eight weights in each int32."""

from dataclasses import dataclass

import numpy as np

from ...errors import BadInputError
from ...storage import Storage
from ...tensors import DType, Stored, Tensor
from ...tensors.operations.nibbles import Nibbles
from . import Decoded, Encoding, Tensors

PER_WORD = 8


@dataclass(frozen=True)
class Int4(Encoding):
    """A scale is for a group of one of these sizes within a row. None is the whole row."""

    title = "INT4"

    groups: frozenset[int | None]

    def __or__(self, other: "Int4") -> "Int4":
        return Int4(self.groups | other.groups)

    def decode(self, name: str, stored: Tensors, storage: Storage) -> Decoded | None:
        if not name.endswith(".weight_packed"):
            return None
        weight = name.removesuffix("_packed")
        scale_name, shape_name = f"{weight}_scale", f"{weight}_shape"
        packed, scale = stored[name], stored.get(scale_name)
        if packed.dtype != DType.I32 or len(packed.shape) != 2:
            raise BadInputError(f"{name} is {packed.dtype} {[*packed.shape]}, and packed INT4 is a matrix of int32.")
        if not scale or scale.dtype not in (DType.F32, DType.BF16, DType.F16) or len(scale.shape) != 2:
            found = f"is {scale.dtype} {[*scale.shape]}" if scale else "is missing"
            raise BadInputError(f"{scale_name} {found}, but {name} calls for a matrix of floats.")
        rows, words = packed.shape
        columns = words * PER_WORD
        if not any(size and size * scale.shape[1] == columns for size in self.groups):  # the last word may not be full
            columns = _stated_columns(shape_name, stored.get(shape_name), packed, storage)
        sizes = {min(size or columns, columns) for size in self.groups}
        if len(fitting := [size for size in sizes if scale.shape == (rows, -(-columns // size))]) != 1:
            raise BadInputError(
                f"{scale_name} has the shape {[*scale.shape]}, which does not fit {rows} rows of {columns} weights in "
                f"groups of {' or '.join(map(str, sorted(sizes)))}. Check that the quantization_config belongs to them."
            )
        companions = tuple(own for own in (scale_name, shape_name) if own in stored)
        return Decoded(weight, Nibbles(packed, scale, fitting[0], "int4", weight), (rows, columns), companions)


def _stated_columns(name: str, shape: Tensor | None, packed: Tensor, storage: Storage) -> int:
    if isinstance(shape, Stored) and shape.dtype in (DType.I32, DType.I64) and shape.nbytes == shape.span.size:
        stated = np.frombuffer(storage.read(shape.file, shape.offset, min(shape.nbytes, 24)), shape.dtype.torch_name)
        if len(stated) == 2 and stated[1] > 0 and (stated[0], -(-stated[1] // PER_WORD)) == packed.shape:
            return int(stated[1])
    raise BadInputError(f"{name} is missing, or is not the shape of the weights that are packed as {[*packed.shape]}.")
