"""Reads PyTorch's distributed checkpoint: an index, `.metadata`, and data files of torch.save archives end to end."""

import io
import re
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ...errors import BadInputError
from ...storage import Folder, Range
from ...storage.assumptions import Assumption
from ...storage.stated_crcs import Member
from ...tensors import DType, Stored, Tensor, Zeros, concatenate
from ...tensors.expressions import Shape
from .. import limits
from ..torch import torch_save, zip_archive
from ..torch.pickle_reader import Inert, fields_of, origin_of
from . import dcp_index

INDEX = ".metadata"
NUMBER = re.compile(r"\d+")
INDEX_BLOCK = 32 << 20
LONGEST_HEADERS = 2048
FEW_CHUNKS = 20_000  # so many headers are parsed in seconds

Placed = list[tuple[Shape, Tensor]]  # chunks, each behind its offsets


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    place: Range


class _Sample(NamedTuple):
    """The one chunk of its kind that is parsed. Without a `header`, the others must be parsed too."""

    place: Range
    tensor: Stored
    header: bytes
    members: list[Member]


@dataclass(frozen=True)
class TensorEntry:
    dtype: DType | None
    shape: Shape
    chunks: tuple[Box, ...]


class DcpFolder:
    """The index of a checkpoint. An item's own header is read only when its key is asked for."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._where = folder, f"{folder}/{INDEX}"
        self._files: dict[str, Range] = {}
        self._sound: set[int] = set()  # the ids of offsets, which many items share
        self.tensors: dict[str, TensorEntry] = {}
        self.objects: dict[str, Range] = {}
        index = self._require(INDEX, "a torch_dist checkpoint needs this index (copies often skip hidden files)")
        root, self._items = dcp_index.load(self._read_index(index), self._where)
        self._parse(fields_of(root))
        self.paths = _paths(fields_of(root).get("planner_data"))

    def read_object(self, key: str) -> Any:
        return self._read_item(key, self.objects[key])

    def read_tensors(self, keys: Collection[str]) -> dict[str, Tensor]:
        """Whole tensors, put together from chunks that must cover each exactly once."""
        is_many = sum(len(self.tensors[key].chunks) for key in keys) > FEW_CHUNKS
        self._require_apart(keys)
        firsts: dict[object, tuple[str, Chunk]] = {}
        counts = Counter[object]()
        for key in keys:
            for kind, chunk in self._kinds(key, is_many):
                firsts.setdefault(kind, (key, chunk))
                counts[kind] += 1
        read = self._folder.read_headers(lambda kind: self._read_sample(*firsts[kind], counts[kind] > 1), firsts)
        samples, tiler = dict(zip(firsts, read, strict=True)), _Tiler(self._where)

        def whole(key: str) -> Tensor:
            placed = [
                (chunk.offsets, self._like(samples[kind], key, chunk)) for kind, chunk in self._kinds(key, is_many)
            ]
            return tiler.whole(key, self.tensors[key], placed)

        if all(sample.header or counts[kind] == 1 for kind, sample in samples.items()):
            return {key: whole(key) for key in keys}
        return dict(zip(keys, self._folder.read_headers(whole, keys), strict=True))

    def _kinds(self, key: str, is_many: bool) -> Iterator[tuple[object, Chunk]]:
        """The same tensor of each layer and expert has one header. So has that of each rank, as a rule."""
        entry = self.tensors[key]
        alike = NUMBER.sub("", key), entry.dtype and entry.dtype.name, len(entry.shape)
        for chunk in self.chunks(key):
            own = None if is_many else chunk if chunk.place.file.is_local else chunk.place.file
            yield (alike, len(chunk.offsets), chunk.sizes, chunk.place.size, own), chunk

    def chunks(self, key: str) -> list[Chunk]:
        """Those that are not empty."""
        items = self._items[key]
        rows = {offsets: row for row, offsets in enumerate(items.offsets)}
        return [
            Chunk(*box, self._place(items, rows[box.offsets])) for box in self.tensors[key].chunks if all(box.sizes)
        ]

    def _read_index(self, index: Range) -> bytes:
        """In blocks, since one read would hold hundreds of megabytes twice."""
        limits.DCP_INDEX.require(index.size, self._where)
        content = io.BytesIO()
        for start in range(index.start, index.stop, INDEX_BLOCK):
            content.write(self._folder.storage.read(index.file, start, min(INDEX_BLOCK, index.stop - start)))
        return content.getvalue()

    def _place(self, items: dcp_index.Items, row: int) -> Range:
        file, start, _ = self._files[items.paths[row]]
        return Range(file, start + items.starts[row], start + items.starts[row] + items.lengths[row])

    def _require(self, path: str, why: str) -> Range:
        return self._folder.require(path, why).whole

    def _parse(self, root: dict[str, Any]) -> None:
        stored, entries = root.get("storage_data"), root.get("state_dict_metadata")
        if not (isinstance(stored, dict) and isinstance(entries, dict) and all(type(key) is str for key in entries)):
            raise self._damaged("it lists no items")
        limits.TENSORS.require(len(entries), self._where)
        for index, info in stored.items():
            self._add_item(fields_of(index), fields_of(info))
        for key, items in self._items.items():
            self._check_items(key, items)
        listed = sum(len(boxes) for entry in entries.values() if type(boxes := fields_of(entry).get("chunks")) is list)
        limits.ALIASED.require(listed - sum(len(items.offsets) for items in self._items.values()), self._where)
        known: dict[int, Box] = {}  # equal chunks are mostly one object
        for key, entry in entries.items():
            items = self._items[key]
            if origin_of(entry).endswith(".BytesStorageMetadata"):
                self._require_items(key, [None])
                self.objects[key] = self._place(items, items.offsets.index(None))
                continue
            fields = fields_of(entry)
            shape, boxes = self._shape(fields.get("size"), key), fields.get("chunks")
            limits.require_shape(shape, f"{key} in {self._where}")
            if not (origin_of(entry).endswith(".TensorStorageMetadata") and isinstance(boxes, list)):
                raise self._damaged(f"{key} is neither a tensor of chunks nor an object")
            for box in (box for box in boxes if id(box) not in known):
                known[id(box)] = Box(*(self._shape(fields_of(box).get(name), key) for name in Box._fields))
            chunks = tuple(known[id(box)] for box in boxes)
            self._require_items(key, (chunk.offsets for chunk in chunks))
            self.tensors[key] = TensorEntry(_dtype(fields.get("properties")), shape, chunks)

    def _add_item(self, index: dict[str, Any], info: dict[str, Any]) -> None:
        key, path, start, length = index.get("fqn"), info.get("relative_path"), info.get("offset"), info.get("length")
        if type(key) is not str:
            raise self._damaged("an item has no name")
        if not (type(start) is int and type(length) is int and 0 <= start < 1 << 62 > length >= 0):
            raise self._damaged(f"an item of {key} has no place")
        if info.get("transform_descriptors"):
            raise BadInputError(f"{self._folder}/{path} is compressed or encrypted, and ckptflow cannot read it.")
        offsets = index.get("offset")
        self._items[key].add(None if offsets is None else self._shape(offsets, key), path, start, length)

    def _check_items(self, key: str, items: dcp_index.Items) -> None:
        for offsets, path, start, length in zip(items.offsets, items.paths, items.starts, items.lengths, strict=True):
            if offsets is not None and id(offsets) not in self._sound:
                if self._shape(offsets, key) is not offsets:
                    raise self._damaged(f"an offset of {key} is no size")
                self._sound.add(id(offsets))
            if type(path) is not str:
                raise self._damaged(f"an item of {key} has no place")
            if not (whole := self._files.get(path)):
                whole = self._files[path] = self._require(path, f"{INDEX} names it")
            if start + length > whole.stop - whole.start:
                raise BadInputError(
                    f"{self._folder}/{path} is cut off: it has {whole.size} bytes, but {INDEX} needs {start + length}. "
                    "Download or copy it again."
                )

    def _require_items(self, key: str, wanted: Iterable[Shape | None]) -> None:
        found = set(listed := self._items[key].offsets)
        if len(found) < len(listed):
            raise self._damaged(f"it lists a chunk of {key} twice")
        for offsets in (offsets for offsets in wanted if offsets not in found):
            raise BadInputError(f"{self._where} has no data for the chunk of {key} at {offsets}.")

    def _shape(self, numbers: Any, key: str) -> Shape:
        is_listed = type(numbers) in (tuple, list) and len(numbers) <= limits.AXES.most
        if not is_listed or not all(type(number) is int and number >= 0 for number in numbers):
            raise self._damaged(f"a size or an offset of {key} is no short list of whole numbers")
        return tuple(numbers)

    def _require_apart(self, keys: Iterable[str]) -> None:
        """Chunks often have one shape, so nothing else shows that one points at another's bytes."""
        by_file: dict[str, tuple[array[int], list[str]]] = defaultdict(lambda: (array("q"), []))
        for key in keys:
            for _, _, (file, start, stop) in self.chunks(key):
                edges, names = by_file[file.location]
                edges.extend((start, stop))
                names.append(key)
        for edges, names in by_file.values():
            for (_, stop, key), (start, _, other) in pairwise(sorted(zip(edges[::2], edges[1::2], names, strict=True))):
                if start < stop:
                    raise self._damaged(f"chunks of {key} and {other} lie in the same bytes")

    def _damaged(self, cause: str) -> BadInputError:
        return BadInputError(f"{self._where} is damaged, or is no checkpoint index: {cause}.")

    def _read_item(self, key: str, place: Range) -> Any:
        return torch_save.read_range(self._folder.storage, place, _item_name(key, place))

    def _read_sample(self, key: str, chunk: Chunk, has_peers: bool) -> _Sample:
        tensor, place, storage = self._read_chunk(key, chunk), chunk.place, self._folder.storage
        is_alone = place.size - tensor.nbytes < LONGEST_HEADERS  # and not a view of a larger storage
        header = storage.read(place.file, place.start, tensor.offset - place.start) if has_peers and is_alone else b""
        is_usual = header.startswith(zip_archive.LOCAL_HEADER)  # torch's older form names a storage after its address
        return _Sample(place, tensor, header if is_usual else b"", storage.crcs.within(tensor.span))

    def _like(self, sample: _Sample, key: str, chunk: Chunk) -> Tensor:
        """Its header is only compared with the sample's: on a server, once its data is read."""
        (place, first, header, members), (file, start, _), storage = sample, chunk.place, self._folder.storage
        if chunk.place == place:
            return first
        if not header or (place.file.is_local and storage.read(file, start, len(header)) != header):
            return self._read_chunk(key, chunk)
        tensor = Stored(first.dtype, first.shape, file, start + len(header), first.strides)
        if not place.file.is_local:
            storage.assumptions.add(Assumption(Range(file, start, tensor.offset), tensor.span, header.__eq__))
        for member in members:
            data = Range(file, member.data.start - place.start + start, member.data.stop - place.start + start)
            storage.crcs.add(Member(data, _item_name(key, data), member.name, None))
        return tensor

    def _read_chunk(self, key: str, chunk: Chunk) -> Stored:
        entry, tensor = self.tensors[key], self._read_item(key, chunk.place)
        if not isinstance(tensor, Stored) or (tensor.dtype, tensor.shape) != (entry.dtype, chunk.sizes):
            raise BadInputError(f"{chunk.place.file.location} does not hold the chunk of {key} that {INDEX} describes.")
        if not len(chunk.offsets) == len(chunk.sizes) == len(entry.shape):
            raise BadInputError(f"The chunks of {key} in {self._folder} do not have the axes of the whole tensor.")
        return tensor


def _item_name(key: str, place: Range) -> str:
    return f"The item of {key} in {place.file.location}"


def _paths(planned: Any) -> dict[str, tuple[str, ...]]:
    """For each key, the way to it through the dictionaries that were saved."""
    found = planned.items() if isinstance(planned, dict) else ()
    return {key: tuple(map(str, path)) for key, path in found if type(path) is tuple and path}


def _dtype(properties: Any) -> DType | None:
    match properties.state if isinstance(properties, Inert) else None:
        case {"dtype": dtype} | (dtype, *_):
            return torch_save.TORCH_DTYPES.get(origin_of(dtype))
    return None


class _Tiler:
    """Cuts at every chunk's edges on one axis, and tiles each slab on the axes that remain."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._extra_pieces = 0

    def whole(self, key: str, entry: TensorEntry, chunks: Placed) -> Tensor:
        if entry.dtype and not chunks and 0 in entry.shape:
            return Zeros(entry.dtype, entry.shape)
        return self._tile(chunks, entry.shape, 0, f"{key} in {self._where}")

    def _tile(self, chunks: Placed, shape: Shape, axis: int, what: str) -> Tensor:
        if not chunks or (axis == len(shape) and len(chunks) > 1):
            raise BadInputError(
                f"The chunks of {what} {'overlap' if chunks else 'leave a hole'}, so its values are unknown."
            )
        if len(chunks) == 1 and chunks[0][1].shape[axis:] == shape[axis:] and not any(chunks[0][0][axis:]):
            return chunks[0][1]
        spans = [(offsets[axis], offsets[axis] + tensor.shape[axis]) for offsets, tensor in chunks]
        edges = sorted({0, shape[axis], *(edge for span in spans for edge in span)})
        if edges[-1] != shape[axis]:
            raise BadInputError(f"A chunk of {what} lies outside its shape, {shape}.")
        covered = [range(bisect_left(edges, start), bisect_left(edges, stop)) for start, stop in spans]
        self._extra_pieces += sum(map(len, covered)) - len(chunks)
        limits.PIECES.require(self._extra_pieces, what)
        slabs: list[Placed] = [[] for _ in pairwise(edges)]
        for (offsets, tensor), own in zip(chunks, covered, strict=True):
            for at in own:
                start, stop = edges[at] - offsets[axis], edges[at + 1] - offsets[axis]
                slabs[at].append((offsets, tensor if len(own) == 1 else tensor.slice(axis, start, stop)))
        return concatenate([self._tile(slab, shape, axis + 1, what) for slab in slabs], axis)
