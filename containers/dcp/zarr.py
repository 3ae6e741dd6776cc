"""Arrays of zarr version 2 as Megatron-Core writes them: uncompressed chunks, a file each."""

from collections.abc import Mapping
from typing import NamedTuple

from ...errors import BadInputError
from ...storage import Range, Storage
from ...tensors import DType, Stored, Tensor, concatenate
from ...tensors.expressions import Shape
from .. import json_text, limits

DESCRIPTION = ".zarray"
DTYPES = {"<f4": DType.F32, "<f2": DType.F16, "<f8": DType.F64, "bfloat16": DType.BF16}
UNDERSTOOD: dict[str, list[object]] = {
    "zarr_format": [2],
    "order": ["C"],
    "compressor": [None],
    "filters": [None, []],
    "dtype": [*DTYPES],
}


class Array(NamedTuple):
    """`grid` counts the chunks along each axis."""

    tensor: Tensor
    grid: Shape


def read(storage: Storage, files: Mapping[str, Range], path: str, where: str) -> Array:
    """The array in the folder `path` among `files`."""
    place, where = files[f"{path}/{DESCRIPTION}"], f"{path} in {where}"
    stated = json_text.parse_object(limits.CONFIG.read(storage, place, where), f"{DESCRIPTION} of {where}")
    if odd := next((name for name, values in UNDERSTOOD.items() if stated.get(name) not in values), None):
        raise BadInputError(f"{where} has {odd} = {stated.get(odd)!r:.80}, which ckptflow cannot read.")
    dtype, shape, chunk = DTYPES[stated["dtype"]], stated.get("shape"), stated.get("chunks")
    is_listed = isinstance(shape, list) and isinstance(chunk, list) and len(shape) == len(chunk) > 0
    if not (is_listed and shape and chunk and all(type(size) is int and size > 0 for size in shape + chunk)):
        raise BadInputError(f"{DESCRIPTION} of {where} is damaged: it gives no shape and chunks.")
    limits.require_shape(shape, where)
    limits.require_shape(chunk, where)
    if (separator := stated.get("dimension_separator") or ".") not in (".", "/"):
        raise BadInputError(f"{DESCRIPTION} of {where} is damaged: its dimension_separator is {separator!r:.40}.")
    grid = tuple(-(-whole // part) for whole, part in zip(shape, chunk, strict=True))

    def tile(index: Shape) -> Tensor:
        if (axis := len(index)) < len(grid):
            return concatenate([tile((*index, at)) for at in range(grid[axis])], axis).slice(axis, 0, shape[axis])
        name = separator.join(map(str, index))
        found = files.get(f"{path}/{name}")
        tensor = found and Stored.dense(dtype, tuple(chunk), found.file, found.start)
        if not (found and tensor and tensor.nbytes == found.size):
            raise BadInputError(f"The chunk {name} of {where} is missing or cut off. Download or copy it again.")
        return tensor

    whole = tile(())
    for axis, count in enumerate(grid):
        if f"{path}/{separator.join(str(count * (at == axis)) for at in range(len(grid)))}" in files:
            raise BadInputError(f"{where} has more chunks than the shape in its {DESCRIPTION} has room for.")
    return Array(whole, grid)
