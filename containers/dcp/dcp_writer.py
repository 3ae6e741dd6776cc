"""Lays out a PyTorch distributed checkpoint: its data files and their index.

It keeps one record for a tensor, however many ranks hold a chunk of it, and makes the rest from those on demand.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from ...tensors import DType, Tensor, Zeros
from ...tensors.expressions import SHAPES_REMEMBERED, Shape
from ..lazy_files import Cut, Rendered, Sharded, Share
from ..segments import Segment, total_size
from ..torch import pickle_writer, torch_layout
from ..torch.pickle_writer import GAP, Call, Instance, around_gaps, integer, scalar
from .dcp_reader import Box

METADATA = "torch.distributed.checkpoint.metadata"
STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"

Names = tuple[str, ...]  # the data files of a group of ranks
Boxes = tuple[tuple[Box, ...], ...]  # the chunks of a tensor that each of the first ranks holds


class _Item(NamedTuple):
    """An archive in a data file. The parts of its pickled place in the index go around its file and its offset."""

    rank: int
    segments: list[Segment]
    length: int
    before_file: bytes
    after_offset: bytes


class _Tiling:
    """What all tensors of one dtype, shape and cut have in common. `leading` are the axes that they are stacked on."""

    def __init__(self, dtype: DType, shape: Shape, leading: Shape, boxes: Boxes) -> None:
        self.cuts: Sequence[Cut] = [partial(_chunk, boxes, number) for number in range(max(map(len, boxes)))]
        self.items: list[_Item] = []
        self.chunks: list[bytes] = []  # each pickled, from where its position on the leading axes ends
        whole = {"properties": _properties(dtype), "size": _size(*leading, *shape), "chunks": [GAP]}
        self.around_chunks = around_gaps(Instance(f"{METADATA}.TensorStorageMetadata", whole))
        for rank, (offsets, sizes) in ((rank, box) for rank, own in enumerate(boxes) for box in own):
            sizes = (1,) * len(leading) + sizes
            box = {"offsets": _size(GAP, *offsets), "sizes": _size(*sizes)}
            self.before_chunk, chunk = around_gaps(Instance(f"{METADATA}.ChunkStorageMetadata", box))
            self.chunks.append(chunk)
            segments, length = _archive_around(dtype, sizes)
            *self.around_key, before_file, self.before_offset, after = _place({"offset": box["offsets"]}, length)
            self.items.append(_Item(rank, segments, length, before_file, after))


class _Object:
    """Likewise for all keys that hold one value, which lies in the first rank's file."""

    cuts: Sequence[Cut] = ()

    def __init__(self, segments: list[Segment]) -> None:
        before_key, before_file, self.before_offset, after = _place({}, length := total_size(segments))
        self.around_key, self.items = [before_key, b""], [_Item(0, segments, length, before_file, after)]


class _Record(NamedTuple):
    files: Names
    key: str
    kind: _Tiling | _Object
    position: Shape = ()
    tensor: Tensor | None = None


class Builder:
    """Takes tensors and objects in the order of the data files, and then gives those and their index."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._tilings: dict[object, _Tiling] = {}
        self._objects: dict[int, _Object] = {}

    def add_tensor(
        self, files: Names, key: str, tensor: Tensor, boxes: Boxes, leading: Shape = (), position: Shape = ()
    ) -> None:
        """The key stacks such tensors on axes of the lengths `leading`, and this one lies at `position` on those."""
        if not any(boxes):
            return
        if not (tiling := self._tilings.get(alike := (tensor.dtype, tensor.shape, leading, boxes))):
            tiling = self._tilings[alike] = _Tiling(*alike)
        self._records.append(_Record(files, sys.intern(key), tiling, position, tensor))

    def add_object(self, files: Names, key: str, item: list[Segment]) -> None:
        """`item` has no tensor. It is laid out once for all the keys that hold the same value."""
        if id(item) not in self._objects:
            self._objects[id(item)] = _Object(item)
        self._records.append(_Record(files, key, self._objects[id(item)]))

    def data_files(self) -> list[dict[str, Sharded]]:
        groups: dict[Names, list[_Record]] = defaultdict(list)
        for record in self._records:
            groups[record.files].append(record)
        patterns: dict[tuple[int, ...], list[Segment]] = {}
        return [dict(_data_files(files, records, patterns)) for files, records in groups.items()]

    def index(self) -> Rendered:
        return Rendered(partial(_index, self._records))


def _data_files(
    files: Names, records: list[_Record], patterns: dict[tuple[int, ...], list[Segment]]
) -> Iterator[tuple[str, Sharded]]:
    """Ranks whose archives are alike get the same pattern and shares."""
    kinds = dict.fromkeys(record.kind for record in records)
    made: dict[object, tuple[list[Segment], list[Share]]] = {}
    for rank, file in enumerate(files):
        held = {kind: [item.segments for item in kind.items if item.rank == rank] for kind in kinds}
        if (alike := tuple(tuple(map(id, own)) for own in held.values())) not in made:
            archives = [archive for record in records for archive in held[record.kind]]
            if (order := tuple(map(id, archives))) not in patterns:
                patterns[order] = [segment for archive in archives for segment in archive]
            cuts = {
                kind: [cut for cut, own in zip(kind.cuts, held[kind], strict=False) if _has_data(own)] for kind in kinds
            }
            shares = [Share(own.tensor, cut) for own in records if own.tensor for cut in cuts[own.kind]]
            made[alike] = patterns[order], shares
        yield file, Sharded(*made[alike], rank)


def _has_data(archive: list[Segment]) -> bool:
    return any(isinstance(segment, Tensor) for segment in archive)


def _chunk(boxes: Boxes, number: int, tensor: Tensor, rank: int) -> Tensor:
    for axis, (start, size) in enumerate(zip(*boxes[rank][number], strict=True)):
        if size != tensor.shape[axis]:
            tensor = tensor.slice(axis, start, start + size)
    return tensor


def _index(records: list[_Record]) -> Iterator[bytes]:
    fields: dict[str, Any] = {"state_dict_metadata": {GAP: GAP}, "planner_data": None, "storage_data": {GAP: GAP}}
    fields |= {"storage_meta": None, "version": "1.0.0"}
    start, _, middle, _, end = around_gaps(Instance(f"{METADATA}.Metadata", fields))
    yield pickle_writer.START + start
    yield from _entries(records)
    yield middle
    yield from _places(records)
    yield end + pickle_writer.END


def _entries(records: list[_Record]) -> Iterator[bytes]:
    by_key: dict[str, list[_Record]] = defaultdict(list)
    for record in records:
        by_key[record.key].append(record)
    (no_tensor,) = around_gaps(Instance(f"{METADATA}.BytesStorageMetadata"))
    for key, own in by_key.items():
        if not isinstance(first := own[0].kind, _Tiling):
            yield scalar(key) + no_tensor
            continue
        yield scalar(key) + first.around_chunks[0]
        for _, _, kind, position, _ in own:
            assert isinstance(kind, _Tiling), f"{key} is a tensor and an object"
            start = kind.before_chunk + b"".join(map(scalar, position))
            yield start + start.join(kind.chunks)
        yield first.around_chunks[1]


def _places(records: list[_Record]) -> Iterator[bytes]:
    ends: dict[Names, list[int]] = {}
    pickled = cache(lambda files: [*map(scalar, files)])
    for files, key, kind, position, _ in records:
        offsets, paths = ends.get(files) or ends.setdefault(files, [0] * len(files)), pickled(files)
        start = b"".join([kind.around_key[0], scalar(key), kind.around_key[1], *map(scalar, position)])
        pieces: list[bytes] = []
        for rank, _, length, before_file, after_offset in kind.items:
            pieces += start, before_file, paths[rank], kind.before_offset, integer(offsets[rank]), after_offset
            offsets[rank] += length
        yield b"".join(pieces)


def _place(fields: dict[str, Any], length: int) -> list[bytes]:
    """A key and value of `storage_data`, around the item's name, any gap in `fields`, its file and its offset."""
    index = Instance(f"{METADATA}.MetadataIndex", {"fqn": GAP, **fields, "index": None})
    return around_gaps(index, Instance(STORAGE_INFO, {"relative_path": GAP, "offset": GAP, "length": length}))


@lru_cache(SHAPES_REMEMBERED)
def _archive_around(dtype: DType, sizes: Shape) -> tuple[list[Segment], int]:
    """Chunks of one shape differ only in their data, for which zeros stand here. Also gives the archive's size."""
    segments = torch_layout.layout(Zeros(dtype, sizes))
    return segments, total_size(segments)


def _size(*shape: object) -> Call:
    return Call("torch.Size", (shape,))


def _properties(dtype: DType) -> Instance:
    strided = Call("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Call(f"{METADATA}._MEM_FORMAT_ENCODING", (0,))
    return Instance(
        f"{METADATA}.TensorProperties", (torch_layout.dtype_global(dtype), strided, False, contiguous, False)
    )
