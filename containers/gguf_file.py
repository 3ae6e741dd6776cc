"""GGUF: keys, a table of tensors, and their data. The `gguf` package makes the header."""

import math
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ..errors import BadInputError
from ..storage import File, Storage
from ..tensors import DType, Stored, Tensor
from ..tensors.expressions import Shape
from .segments import Segment

ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
READ_AT_ONCE = 1 << 20
Kind = gguf.GGUFValueType
SIZES = {Kind.BOOL: 1, Kind.UINT32: 4, Kind.INT32: 4, Kind.FLOAT32: 4}  # of all that `layout` writes


class Entry(NamedTuple):
    """`kind` is ggml's name for its type. The bytes of `parts` lie end to end."""

    kind: str
    shape: Shape
    parts: Sequence[Tensor]


def layout(architecture: str, keys: Mapping[str, Any], entries: Mapping[str, Entry]) -> list[Segment]:
    """`{arch}` in a key stands for the architecture. A whole number is unsigned, unless it is in a list."""
    writer, data = gguf.GGUFWriter(None, architecture), list[Segment]()
    for key, value in keys.items():
        kind = Kind.UINT32 if type(value) is int else Kind.get_type(value)
        of_items = Kind.get_type(value[0]) if kind == Kind.ARRAY else None
        writer.add_key_value(key.format(arch=architecture), value, kind, of_items)
    for name, entry in entries.items():
        size = sum(part.nbytes for part in entry.parts)
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[entry.kind])
        data += [*entry.parts, *filter(None, [bytes(-size % ALIGNMENT)])]
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder, "header"))
        try:
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        except (struct.error, OverflowError) as error:
            raise BadInputError(f"A number in the model's config is too large for GGUF: {error}.") from None
        finally:
            writer.close()
        header = path.read_bytes()
    return [header + bytes(-len(header) % ALIGNMENT), *data]


def read(storage: Storage, file: File) -> dict[str, tuple[str, Tensor]]:
    """The tensors of a file that `layout` made, with their kinds. A quantised one has the bytes of each row.

    The package's reader needs a local file, and takes seconds over a vocabulary.
    """
    header, table = _Header(storage, file), []
    try:
        magic, version, tensor_count, key_count = header.numbers("IIQQ")
        if (magic, version) != (gguf.GGUF_MAGIC, gguf.GGUF_VERSION):
            raise ValueError
        for _ in range(key_count):
            header.text()
            header.skip_value(*header.numbers("I"))
        for _ in range(tensor_count):
            name, (axes,) = header.text().decode(), header.numbers("I")
            *lengths, number, offset = header.numbers(f"{axes}QIQ")
            kind, shape = gguf.GGMLQuantizationType(number), tuple(reversed(lengths))
            if not (dtype := DType.__members__.get(kind.name)):
                dtype, shape = DType.U8, gguf.quant_shape_to_byte_shape(shape, kind)
            table.append((name, kind.name, dtype, shape, offset))
    except (ValueError, LookupError, struct.error):
        raise BadInputError(f"{file.location} has a damaged header, near byte {header.position}.") from None
    start = header.position + -header.position % ALIGNMENT
    if any(start + offset + math.prod(shape) * dtype.itemsize > file.size for *_, dtype, shape, offset in table):
        raise BadInputError(f"{file.location} is cut off.")
    return {name: (kind, Stored.dense(dtype, shape, file, start + at)) for name, kind, dtype, shape, at in table}


class _Header:
    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file = storage, file
        self._content = b""
        self.position = self._start = 0

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", self._take(struct.calcsize(f"<{form}")))

    def text(self) -> bytes:
        return self._take(int.from_bytes(self._take(8), "little"))

    def skip_value(self, kind: int) -> None:
        kind, count = self.numbers("IQ") if kind == Kind.ARRAY else (kind, 1)
        if kind != Kind.STRING:
            self.position += SIZES[Kind(kind)] * count
        for _ in range(count if kind == Kind.STRING else 0):
            self.text()

    def _take(self, size: int) -> bytes:
        if self.position + size > self._start + len(self._content):
            if size > (left := self._file.size - self.position):
                raise ValueError
            self._start = self.position
            self._content = self._storage.read(self._file, self.position, min(left, max(size, READ_AT_ONCE)))
        self.position += size
        return self._content[self.position - self._start - size : self.position - self._start]
