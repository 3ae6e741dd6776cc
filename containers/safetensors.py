"""The safetensors container: a length, a JSON header, then the tensors end to end."""

import json
import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import BadInputError
from ..storage import File, Storage
from ..tensors import DType, Stored, Tensor
from ..tensors.expressions import Shape, dense_strides
from . import limits, signatures
from .segments import Segment

METADATA = "__metadata__"
EMPTY_FILE_BOUND = 48  # the length field, the metadata and the padding
DTYPE_ORDER = {dtype: position for position, dtype in enumerate(DType)}


class _Form(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape
    size: int


def read(storage: Storage, file: File) -> dict[str, Tensor]:
    """The tensors of a file, once its whole header has proved consistent."""
    header, data_start = _read_header(storage, file)
    header.pop(METADATA, None)
    tensors: dict[str, Tensor] = {}
    spans = []
    forms: dict[Any, _Form] = {}  # most tensors of a large model share a few
    for name, entry in header.items():
        kind, shape, start, stop = _fields(file, name, entry)
        if not (form := forms.get((kind, shape))):
            form = forms[kind, shape] = _form(file, name, kind, shape)
        if form.size != stop - start:
            raise BadInputError(
                f"{file.location} is damaged: {name} has {stop - start} bytes, "
                f"but {kind} of shape {list(shape)} needs {form.size}."
            )
        tensors[name] = Stored(form.dtype, form.shape, file, data_start + start, form.strides)
        spans.append((start, stop, name))
    position = 0
    for start, stop, name in sorted(spans):
        if start != position:
            fault = "leaves a gap after" if start > position else "overlaps"
            raise BadInputError(f"{file.location} is damaged: {name} {fault} the data before it.")
        position = stop
    if (spare := file.size - data_start - position) < 0:
        raise _cut_off(file, data_start + position)
    if spare:
        raise BadInputError(f"{file.location} is damaged: {spare} bytes follow its last tensor.")
    return tensors


def layout(tensors: Mapping[str, Tensor], last: Mapping[str, Tensor] | None = None) -> list[Segment]:
    """The same bytes as the safetensors library writes: widest type first, so that each tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: (-DTYPE_ORDER[item[1].dtype], item[0]))
    ordered += (last or {}).items()  # these stay in the caller's order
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
    if not 0 < length <= min(limits.HEADER.most, file.size - 8):
        if kind := signatures.recognise(storage.read(file, 0, min(file.size, signatures.LONGEST))):
            raise BadInputError(f"{file.location} is not a safetensors file. It is {kind}.")
        limits.HEADER.require(length, f"{file.location}, which claims a header of {length} bytes,")
        if length:
            raise _cut_off(file, 8 + length)
    where, content = f"The header of {file.location}", storage.read(file, 8, length)
    limits.require_few_json_values(content, where)
    limits.require_few_tensors(content, 0, file.location)
    try:
        pairs = json.loads(content.decode(), object_pairs_hook=tuple)  # a dict would hide a repeated key
        if type(pairs) is not tuple:
            raise BadInputError(f"{where} must hold a JSON object, not {type(pairs).__name__}.")
        header = dict(pairs)
        "".join(header).encode()  # JSON can spell half a character
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except ValueError as error:
        raise BadInputError(f"{where} is not valid JSON: {error}. Download or copy it again.") from None
    if len(header) < len(pairs):
        raise BadInputError(f"{where} gives {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice.")
    return header, 8 + length


def _fields(file: File, name: str, entry: Any) -> tuple[str, Shape, int, int]:
    if type(entry) is tuple and len(fields := dict(entry)) == len(entry):
        kind, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
        if type(kind) is str and type(shape) is list and type(offsets) is list:  # noqa: SIM102
            if len(offsets) == 2 and set(map(type, shape + offsets)) == {int}:
                return kind, tuple(shape), offsets[0], offsets[1]
    raise _malformed(file, name)


def _form(file: File, name: str, kind: str, shape: Shape) -> _Form:
    if kind not in DType.__members__:
        raise BadInputError(f"{name} in {file.location} has the dtype {kind:.40}, which ckptflow cannot read.")
    if any(length < 0 for length in shape):
        raise _malformed(file, name)
    limits.require_shape(shape, f"{name} in {file.location}")
    return _Form(DType[kind], shape, dense_strides(shape), math.prod(shape) * DType[kind].itemsize)


def _malformed(file: File, name: str) -> BadInputError:
    return BadInputError(f"{file.location} is damaged: the header entry of {name} is malformed.")


def _cut_off(file: File, needed: int) -> BadInputError:
    return BadInputError(
        f"{file.location} is cut off: it has {file.size} bytes, but needs at least {needed}. Download or copy it again."
    )
