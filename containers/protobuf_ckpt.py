"""MindSpore's `.ckpt`: protobuf records, each with a name, a shape, a dtype and all or a slice of a tensor's bytes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from ..errors import BadInputError
from ..storage import File, Range, Storage
from ..storage.assumptions import Assumption
from ..tensors import DType, Tensor
from ..tensors.expressions import Shape
from ..tensors.operations.scattered import from_ranges, stretch
from . import limits, protobuf_guesses, signatures
from .protobuf_guesses import Guess, Record
from .segments import FileCrc, Segment

DTYPES = {
    "Float16": DType.F16,
    "BFloat16": DType.BF16,
    "Float32": DType.F32,
    "Float64": DType.F64,
    "Bool": DType.BOOL,
    **{f"Int{bits}": DType[f"I{bits}"] for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": DType[f"U{bits}"] for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
TEXT = "str"
SLICE = 1 << 29  # where MindSpore cuts, since a protobuf message cannot hold 2 GiB
CRC_MARK = b"crc_num" + bytes(6)  # the CRC is a ten-byte big-endian number
TRAILER_SIZE = len(CRC_MARK) + 4
ENCRYPTED = (b"\xd8\x5e\x3a\x7f", b"\xd9\x5e\x3a\x7f", b"\xda\x5e\x3a\x7f")
LOOK_AHEAD = 256

# A key byte is a field's number times eight, plus 2 if a length follows.
RECORD = NAME = PACKED_SIZES = 0x0A
TENSOR = DTYPE = 0x12
HASH_TABLE = CONTENT = 0x1A
SIZE = 0x08


@dataclass(frozen=True)
class Contents:
    """`texts` names the entries that are strings. `crc32` is the trailer's, and covers `records`."""

    tensors: dict[str, Tensor]
    texts: list[str]
    records: Range
    crc32: int | None


def read(storage: Storage, file: File) -> Contents:
    """Refuses what MindSpore would load as other values than were saved: short, long and repeated tensors."""
    _check_start(storage.read(file, 0, min(file.size, signatures.LONGEST)), file)
    trailer = storage.read(file, max(0, file.size - TRAILER_SIZE))
    has_crc = len(trailer) == TRAILER_SIZE and trailer.startswith(CRC_MARK)
    span = Range(file, 0, file.size - TRAILER_SIZE * has_crc)
    tensors: dict[str, Tensor] = {}
    texts: dict[str, None] = {}
    for name, slices in groupby(_Parser(storage, span).records(), key=lambda record: record.name):
        if name in tensors or name in texts:
            raise BadInputError(f"{file.location} holds {name} twice. It may be two checkpoints joined together.")
        records = list(slices)
        if records[0].dtype == TEXT:
            texts[name] = None
        else:
            tensors[name] = _tensor(records, file)
    return Contents(tensors, [*texts], span, int.from_bytes(trailer[-4:], "big") if has_crc else None)


def layout(tensors: Mapping[str, Tensor], *, with_crc: bool = False) -> list[Segment]:
    """The same bytes as `mindspore.save_checkpoint` writes."""
    segments: list[Segment] = []
    for name, tensor in tensors.items():
        width = tensor.dtype.itemsize
        for start in range(0, tensor.nbytes, SLICE):
            stop = min(start + SLICE, tensor.nbytes)
            segments += [_prefix(name, tensor, stop - start), *stretch(tensor, start // width, stop // width)]
    return [*segments, CRC_MARK, FileCrc(1)] if with_crc else segments


def _prefix(name: str, tensor: Tensor, size: int) -> bytes:
    """All of a record but its content, which is the last field at every level."""
    sizes = b"".join(bytes([SIZE]) + _varint(length) for length in tensor.shape)
    inner = sizes + _field(DTYPE, DTYPE_NAMES[tensor.dtype].encode()) + _field(CONTENT, b"", size)
    return _header(name, _field(TENSOR, inner, size), size)


def _header(name: str, fields: bytes, size: int) -> bytes:
    return _field(RECORD, _field(NAME, name.encode()) + fields, size)


def _field(key: int, start: bytes, rest: int = 0) -> bytes:
    return bytes([key]) + _varint(len(start) + rest) + start


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _check_start(start: bytes, file: File) -> None:
    if start.startswith(ENCRYPTED):
        raise BadInputError(f"{file.location} is encrypted. Load it in MindSpore with its key, and save it without.")
    if not start.startswith(bytes([RECORD])):
        kind = signatures.recognise(start) or ("damaged, encrypted or of another kind" if start else "empty")
        raise BadInputError(f"{file.location} is not a MindSpore checkpoint. It is {kind}.")


def _tensor(records: list[Record], file: File) -> Tensor:
    name, kind, shape, *_ = records[0]
    if kind not in DTYPES:
        raise BadInputError(f"{name} in {file.location} has the dtype {kind!r:.40}, which ckptflow cannot read.")
    if any((record.dtype, record.shape) != (kind, shape) for record in records):
        raise BadInputError(f"{file.location} is damaged: the slices of {name} differ in dtype or shape.")
    limits.require_shape(shape, f"{name} in {file.location}")
    dtype, size = DTYPES[kind], sum(record.content.size for record in records)
    shape = () if shape == (0,) and size else shape  # how older versions saved a scalar
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise BadInputError(
            f"{file.location} is cut off or damaged: {name} has {size} bytes, but {dtype} of shape {list(shape)} "
            f"needs {needed}. Download or copy it again."
        )
    return from_ranges(dtype, shape, [record.content for record in records if record.content.size])


class _Parser:
    """Reads the start of each record, and steps over its content."""

    def __init__(self, storage: Storage, span: Range) -> None:
        self._storage, self._span = storage, span
        self._position = self._buffer_start = 0
        self._buffer, self._taken = b"", bytearray()

    def records(self) -> list[Record]:
        records: list[Record] = []
        while self._position < self._span.stop:
            records.append(self._record())
            if not self._span.file.is_local and (layer := protobuf_guesses.last_layer(records)):
                records += self._like(layer)
            limits.TENSORS.require(len(records), self._span.file.location)
            self._position = records[-1].content.stop
        return records

    def _record(self) -> Record:
        self._expect(RECORD)
        stop = self._end_of_field(self._span.stop)
        self._expect(NAME)
        name = self._text(stop)
        self._taken.clear()
        if self._expect(TENSOR, HASH_TABLE) == HASH_TABLE:
            raise BadInputError(f"{name} in {self._span.file.location} is a hash table, and not a tensor.")
        if self._end_of_field(stop) != stop:
            raise self._damaged()
        shape, dtype = self._shape(stop), self._text(stop)
        self._expect(CONTENT)
        if self._end_of_field(stop) != stop:
            raise self._damaged()
        return Record(name, dtype, shape, bytes(self._taken), Range(self._span.file, self._position, stop))

    def _like(self, layer: Sequence[Record]) -> list[Record]:
        """On a server each header would cost a request, so those of further layers are checked with their data."""

        def header_of(name: str, record: Record) -> bytes:
            return _header(name, record.fields, record.content.size)

        def holds(guess: Guess) -> bool:
            return self._storage.read(self._span.file, guess.place.start, len(guess.header)) == guess.header

        guesses = islice(protobuf_guesses.repeated(layer, header_of, self._span.stop), limits.TENSORS.most)
        found = protobuf_guesses.borne_out(guesses, holds, len(layer))
        for guess in found:
            self._storage.assumptions.add(Assumption(guess.place, guess.record.content, guess.header.__eq__))
        return [guess.record for guess in found]

    def _shape(self, limit: int) -> Shape:
        shape: list[int] = []
        while (key := self._expect(SIZE, PACKED_SIZES, DTYPE)) != DTYPE:
            end = self._end_of_field(limit) if key == PACKED_SIZES else self._position + 1
            if end == self._position:
                raise self._damaged()
            while self._position < end:
                shape.append(self._number())
                limits.AXES.require(len(shape), self._span.file.location)
            if key == PACKED_SIZES and self._position != end:
                raise self._damaged()
        return tuple(shape)

    def _expect(self, *keys: int) -> int:
        if (key := self._take(1)[0]) not in keys:
            raise self._damaged()
        return key

    def _end_of_field(self, limit: int) -> int:
        length = self._number()
        if self._position + length > limit:
            raise self._damaged()
        return self._position + length

    def _text(self, limit: int) -> str:
        size = self._end_of_field(limit) - self._position
        if size > 16 * LOOK_AHEAD:
            raise self._damaged()
        try:
            return self._take(size).decode()
        except UnicodeDecodeError:
            raise self._damaged() from None

    def _number(self) -> int:
        number = 0
        for shift in range(0, 63, 7):
            byte = self._take(1)[0]
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise self._damaged()

    def _take(self, size: int) -> bytes:
        start, left = self._position, self._span.stop - self._position
        if size > left:
            raise self._damaged()
        if start + size > self._buffer_start + len(self._buffer):
            self._buffer_start = start
            self._buffer = self._storage.read(self._span.file, start, min(max(size, LOOK_AHEAD), left))
        self._position += size
        self._taken += (taken := self._buffer[start - self._buffer_start : self._position - self._buffer_start])
        return taken

    def _damaged(self) -> BadInputError:
        return BadInputError(
            f"{self._span.file.location} is cut off or damaged: there is no whole record at byte {self._position}. "
            "Download or copy it again."
        )
