"""The safetensors container: a length, a JSON header, then the tensors end to end."""

import json
import struct
from collections.abc import Mapping
from typing import Any

from ..errors import BadInputError
from ..storage import File, Storage
from ..tensors import DType, Stored, Tensor
from . import json_text, signatures
from .segments import Segment

LONGEST_HEADER = 100_000_000
METADATA = "__metadata__"
EMPTY_FILE_BOUND = 48  # the length field, the metadata and the padding
DTYPE_ORDER = {dtype: position for position, dtype in enumerate(DType)}


def read(storage: Storage, file: File) -> dict[str, Tensor]:
    """The tensors of a file, once its whole header has proved consistent."""
    header, data_start = _read_header(storage, file)
    header.pop(METADATA, None)
    tensors = {name: _tensor(file, data_start, name, entry) for name, entry in header.items()}
    position = data_start
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].span):
        if tensor.offset != position:
            fault = "leaves a gap after" if tensor.offset > position else "overlaps"
            raise BadInputError(f"{file.location} is damaged: {name} {fault} the data before it.")
        position += tensor.nbytes
    if position > file.size:
        raise _cut_off(file, position)
    if position < file.size:
        raise BadInputError(f"{file.location} is damaged: {file.size - position} bytes follow its last tensor.")
    return dict(tensors)


def layout(tensors: Mapping[str, Tensor]) -> list[Segment]:
    """The same bytes as the safetensors library writes: widest type first, so that each tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: (-DTYPE_ORDER[item[1].dtype], item[0]))
    header: dict[str, Any] = {METADATA: {"format": "pt"}}
    position = 0
    for name, tensor in ordered:
        header[name] = _entry(tensor, position, position + tensor.nbytes)
        position += tensor.nbytes
    text = _compact(header)
    text += b" " * (-len(text) % 8)
    return [struct.pack("<Q", len(text)) + text, *(tensor for _, tensor in ordered)]


def size_bound(name: str, tensor: Tensor, file_size: int) -> int:
    """The most that a tensor, with its header entry, adds to a file no larger than `file_size`."""
    return tensor.nbytes + len(_compact({name: _entry(tensor, file_size, file_size)}))


def _entry(tensor: Tensor, start: int, stop: int) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": tensor.shape, "data_offsets": [start, stop]}


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _read_header(storage: Storage, file: File) -> tuple[dict[str, Any], int]:
    if file.size < 8:
        raise _cut_off(file, 8)
    (length,) = struct.unpack("<Q", storage.read(file, 0, 8))
    if length > min(LONGEST_HEADER, file.size - 8):
        if kind := signatures.recognise(storage.read(file, 0, min(file.size, signatures.LONGEST))):
            raise BadInputError(f"{file.location} is not a safetensors file. It is {kind}.")
        if length > LONGEST_HEADER:
            raise BadInputError(f"{file.location} is not a safetensors file: it claims a header of {length} bytes.")
        raise _cut_off(file, 8 + length)
    where = f"The header of {file.location}"
    return json_text.parse_object(storage.read(file, 8, length), where, unique_keys=True), 8 + length


def _tensor(file: File, data_start: int, name: str, entry: Any) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, stop)
        ):
            if dtype not in DType.__members__:
                raise BadInputError(f"{name} in {file.location} has the dtype {dtype}, which ckptflow cannot read.")
            tensor = Stored.dense(DType[dtype], tuple(shape), file, data_start + start)
            if tensor.nbytes != stop - start:
                raise BadInputError(
                    f"{file.location} is damaged: {name} has {stop - start} bytes, "
                    f"but {dtype} of shape {shape} needs {tensor.nbytes}."
                )
            return tensor
    raise BadInputError(f"{file.location} is damaged: the header entry of {name} is malformed.")


def _cut_off(file: File, needed: int) -> BadInputError:
    return BadInputError(
        f"{file.location} is cut off: it has {file.size} bytes, but needs at least {needed}. Download or copy it again."
    )
