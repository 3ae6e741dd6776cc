"""Reads what `torch.save` writes: a zip of one pickle and the raw storages of its tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ...errors import BadInputError
from ...storage import File, Range, Storage
from ...tensors import DType, Stored
from ...tensors.expressions import SHAPES_REMEMBERED, Shape
from .. import limits
from . import pickle_reader, torch_legacy, zip_archive
from .pickle_reader import Inert, origin_of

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
# The opcodes with which torch ends each tensor's storage: TUPLE, one that memoises, BINPERSID.
STORAGE_END = re.compile(rb"t(?:q.|r....|\x94)Q", re.DOTALL)


@dataclass(frozen=True, slots=True)
class _Storage:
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

    def locate(key: str, dtype: DType, count: int) -> Range:
        place = archive.locate(f"data/{key}")
        if place.size != count * dtype.itemsize:
            raise BadInputError(f"{where} is damaged: data/{key} has {place.size} bytes for {count} {dtype} values.")
        return place

    return _Rebuilder(where, locate).load(archive.read("data.pkl"))


def _read_legacy(storage: Storage, span: Range, where: str) -> Any:
    """The pickle gives the storages' sizes, which give their places. So it is parsed twice."""
    header = torch_legacy.read_header(storage, span, where)
    contents: dict[str, tuple[DType, int]] = {}

    def note(key: str, dtype: DType, count: int) -> Range:
        contents[key] = dtype, count
        return Range(span.file, 0, count * dtype.itemsize)

    _Rebuilder(where, note).load(header.pickled_object)
    places = torch_legacy.locate(storage, header, contents, span, where)
    return _Rebuilder(where, lambda key, _dtype, _count: places[key]).load(header.pickled_object)


class _Rebuilder:
    """Stands in for torch's functions that turn storages into tensors. A pickle can pass them anything."""

    def __init__(self, where: str, locate: Callable[[str, DType, int], Range]) -> None:
        self._where, self._locate = where, locate
        self._storages: dict[str, _Storage] = {}
        self._tensors = self._repeated = 0

    def load(self, content: bytes) -> Any:
        if len(content) > limits.TENSORS.most:  # building that many would take most of a gigabyte
            limits.TENSORS.require(sum(1 for _ in STORAGE_END.finditer(content)), self._where)
        stand_ins: pickle_reader.StandIns = {
            "torch._utils._rebuild_tensor": self._typed,
            REBUILD_TYPED: self._typed,
            REBUILD_UNTYPED: self._untyped,
            "torch._utils._rebuild_parameter": _first,
            "torch._utils._rebuild_parameter_with_state": _first,
            "torch._tensor._rebuild_from_type_v2": self._without_subclass,
        }
        return pickle_reader.load(content, self._where, stand_ins, self._storage)

    def _storage(self, identifier: Any) -> _Storage:
        match identifier:
            case ("storage", kind, str(key), _, int(count)) | ("storage", kind, str(key), _, int(count), None):
                dtype = self._dtype(STORAGE_DTYPES, kind)
                if not (found := self._storages.get(key)):
                    found = self._storages[key] = _Storage(dtype, self._locate(key, dtype, count))
                if count < 0 or found.place.size != count * dtype.itemsize or (count and found.dtype != dtype):
                    raise BadInputError(f"{self._where} is damaged: the storage {key:.80} has no one size and type.")
                return found if count else _Storage(dtype, found.place)
            case ("storage", _, _, _, _, tuple()):
                raise BadInputError(f"{self._where} holds a view of a storage, as torch 0.3 wrote them. Save it again.")
        raise BadInputError(f"{self._where} is damaged: it refers to something that is no storage.")

    def _typed(self, data: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Stored:
        if any(rest[2:]):  # after requires_grad and the hooks
            raise BadInputError(
                f"{self._where} holds a lazily negated or conjugated tensor, which ckptflow cannot read."
            )
        limits.AXES.require(len(shape), self._where)
        is_listed = type(shape) in (tuple, list) and type(strides) in (tuple, list) and len(shape) == len(strides)
        if not (type(data) is _Storage and is_listed and all(map(_is_extent, (offset, *shape, *strides)))):
            raise BadInputError(f"{self._where} is damaged: a tensor has no storage, offset, shape or strides.")
        limits.require_shape(shape, self._where)
        dtype, (file, start, stop) = data.dtype, data.place
        tensor = Stored(dtype, _shared(*shape), file, start + offset * dtype.itemsize, _shared(*strides))
        if size := tensor.nbytes:
            if tensor.span.stop > stop:
                raise BadInputError(f"{self._where} is damaged: a tensor of shape {shape} reaches outside its storage.")
            self._repeated += max(0, size - tensor.span.size)
            limits.REPEATED.require(self._repeated, self._where)
        self._tensors += 1
        limits.TENSORS.require(self._tensors, self._where)
        return tensor if tensor.offset <= stop else replace(tensor, offset=stop)

    def _untyped(self, data: Any, *rest: Any) -> Stored:
        retyped = _Storage(self._dtype(TORCH_DTYPES, rest[5]), data.place) if type(data) is _Storage else None
        return self._typed(retyped, *rest[:5], *rest[6:])

    def _without_subclass(self, rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
        plain = {REBUILD_TYPED: self._typed, REBUILD_UNTYPED: self._untyped}.get(origin_of(rebuild))
        if plain and len(args) <= pickle_reader.MOST_ARGUMENTS:
            return plain(*args)
        wrapper = Inert(origin_of(kind), args)  # such as a DTensor, whose data is in its state
        wrapper.state = state
        return wrapper

    def _dtype(self, known: dict[str, DType], kind: object) -> DType:
        if not (dtype := known.get(origin_of(kind))):
            raise BadInputError(f"{self._where} holds a tensor of type {origin_of(kind)}, which ckptflow cannot read.")
        return dtype


@lru_cache(SHAPES_REMEMBERED)
def _shared(*lengths: int) -> Shape:
    """One tuple serves all the tensors of all the ranks that have it."""
    return lengths


def _first(tensor: Any, *_rest: Any) -> Any:
    return tensor


def _is_extent(number: Any) -> bool:
    return type(number) is int and 0 <= number <= limits.ELEMENTS.most
