"""Reads what `torch.save` writes: a zip of one pickle and the raw storages of its tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import BadInputError
from ..storage import File, Range, Storage
from ..tensors import DType, Stored
from . import pickle_reader, torch_legacy, zip_archive
from .pickle_reader import origin_of

STORAGE_CLASSES = {
    DType.F32: "torch.FloatStorage",
    DType.F16: "torch.HalfStorage",
    DType.BF16: "torch.BFloat16Storage",
    DType.F64: "torch.DoubleStorage",
    DType.C64: "torch.ComplexFloatStorage",
    DType.I64: "torch.LongStorage",
    DType.I32: "torch.IntStorage",
    DType.I16: "torch.ShortStorage",
    DType.I8: "torch.CharStorage",
    DType.U8: "torch.ByteStorage",
    DType.BOOL: "torch.BoolStorage",
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {UNTYPED_STORAGE: DType.U8}
TORCH_DTYPES = {f"torch.{dtype.torch_name}": dtype for dtype in DType}
REBUILD_TYPED = "torch._utils._rebuild_tensor_v2"
REBUILD_UNTYPED = "torch._utils._rebuild_tensor_v3"


class _Storage(NamedTuple):
    dtype: DType
    place: Range


def read(storage: Storage, file: File) -> Any:
    """The saved object, with lazy tensors in place of torch's, and inert objects in place of all classes."""
    return read_range(storage, Range(file, 0, file.size), file.location)


def read_range(storage: Storage, span: Range, where: str) -> Any:
    try:
        archive = zip_archive.Archive(storage, span, where)
    except BadInputError:
        if storage.read(span.file, span.start, min(span.size, len(torch_legacy.SIGNATURE))) != torch_legacy.SIGNATURE:
            raise
        return _read_legacy(storage, span, where)
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise BadInputError(f"{where} was saved on a big-endian machine, and ckptflow reads only little-endian data.")

    def find_storage(identifier: Any) -> _Storage:
        _, kind, key, _device, count = identifier
        dtype, place = _dtype(STORAGE_DTYPES, kind, where), archive.locate(f"data/{key}")
        if place.size != count * dtype.itemsize:
            raise BadInputError(f"{where} is damaged: data/{key} has {place.size} bytes for {count} {dtype} values.")
        return _Storage(dtype, place)

    return _unpickle(archive.read("data.pkl"), where, find_storage)


def _read_legacy(storage: Storage, span: Range, where: str) -> Any:
    """The pickle gives the storages' sizes, which give their places. So it is parsed twice."""
    header = torch_legacy.read_header(storage, span, where)
    sizes: dict[str, int] = {}
    places: dict[str, Range] = {}

    def find_storage(identifier: Any) -> _Storage:
        _, kind, key, _device, count, view = identifier
        dtype = _dtype(STORAGE_DTYPES, kind, where)
        if view is not None:
            raise BadInputError(f"{where} holds a view of a storage, as torch 0.3 wrote them. Save it again.")
        if (
            type(count) is not int
            or count < 0
            or sizes.setdefault(key, count * dtype.itemsize) != count * dtype.itemsize
        ):
            raise torch_legacy.damaged(where, f"the storage {key} has no one size")
        return _Storage(dtype, places.get(key) or Range(span.file, 0, sizes[key]))

    _unpickle(header.pickled_object, where, find_storage)
    places.update(torch_legacy.locate(header, sizes, span, where))
    return _unpickle(header.pickled_object, where, find_storage)


def _unpickle(content: bytes, where: str, find_storage: Callable[[Any], _Storage]) -> Any:
    def typed(data: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        if any(rest[2:]):  # after requires_grad and the hooks
            raise BadInputError(f"{where} holds a lazily negated or conjugated tensor, which ckptflow cannot read.")
        return _view(data, offset, tuple(shape), tuple(strides), where)

    def untyped(data: _Storage, *rest: Any) -> Any:
        return typed(data._replace(dtype=_dtype(TORCH_DTYPES, rest[5], where)), *rest[:5], *rest[6:])

    stand_ins: pickle_reader.StandIns = {
        "torch._utils._rebuild_tensor": typed,
        REBUILD_TYPED: typed,
        REBUILD_UNTYPED: untyped,
        "torch._utils._rebuild_parameter": _first,
        "torch._utils._rebuild_parameter_with_state": _first,
        "torch._tensor._rebuild_from_type_v2": _without_subclass,
    }
    return pickle_reader.load(content, where, stand_ins, find_storage)


def _first(tensor: Any, *_rest: Any) -> Any:
    return tensor


def _without_subclass(rebuild: Any, _type: Any, args: Any, _state: Any) -> Any:
    return rebuild(*args)


def _dtype(known: dict[str, DType], kind: object, where: str) -> DType:
    if origin_of(kind) not in known:
        raise BadInputError(f"{where} holds a tensor of type {origin_of(kind)}, which ckptflow cannot read.")
    return known[origin_of(kind)]


def _view(data: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], where: str) -> Stored:
    if len(shape) == len(strides) and all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        tensor = Stored(data.dtype, shape, data.place.file, data.place.start + offset * data.dtype.itemsize, strides)
        if not tensor.count or tensor.span.stop <= data.place.stop:
            return tensor
    raise BadInputError(f"{where} is damaged: a tensor of shape {shape} reaches outside its storage.")
