"""Reads PyTorch's distributed checkpoint: an index, `.metadata`, and data files of torch.save archives end to end."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import BadInputError
from ..storage import Folder, Range
from ..tensors import DType, Stored, Tensor, concatenate
from ..tensors.expressions import Shape
from . import pickle_reader, torch_save
from .pickle_reader import fields_of, origin_of

INDEX = ".metadata"


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    place: Range


@dataclass(frozen=True)
class TensorEntry:
    dtype: DType | None
    shape: Shape
    chunks: tuple[Chunk, ...]


class Reader:
    """The index of a checkpoint. An item's own header is read only when its key is asked for."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.tensors: dict[str, TensorEntry] = {}
        self.objects: dict[str, Range] = {}
        index = folder.require(INDEX, "a torch_dist checkpoint needs this index (copies often skip hidden files)")
        root = fields_of(pickle_reader.load(folder.storage.read(index), index.location))
        try:
            self._parse(root)
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise BadInputError(f"{index.location} is damaged, or is no checkpoint index ({error!r}).") from None

    def read_object(self, key: str) -> Any:
        return self._read_item(key, self.objects[key])

    def read_tensors(self, keys: Collection[str]) -> dict[str, Tensor]:
        """Whole tensors, put together from chunks that must cover each exactly once."""
        wanted = [(key, chunk) for key in keys for chunk in self.tensors[key].chunks if all(chunk.sizes)]
        placed: dict[str, list[tuple[Shape, Tensor]]] = defaultdict(list)
        for (key, chunk), tensor in zip(wanted, self._folder.read_headers(self._read_chunk, wanted), strict=True):
            placed[key].append((chunk.offsets, tensor))
        return {key: _tile(placed[key], self.tensors[key].shape, 0, f"{key} in {self._folder}") for key in keys}

    def _parse(self, root: dict[str, Any]) -> None:
        places = {}
        for index, info in root["storage_data"].items():
            offsets = fields_of(index).get("offset")
            places[fields_of(index)["fqn"], None if offsets is None else tuple(offsets)] = self._place(fields_of(info))
        for key, entry in root["state_dict_metadata"].items():
            if origin_of(entry).endswith(".BytesStorageMetadata"):
                self.objects[key] = places[key, None]
                continue
            fields = fields_of(entry)
            boxes = [(tuple(box["offsets"]), tuple(box["sizes"])) for box in map(fields_of, fields["chunks"])]
            if absent := [offsets for offsets, _ in boxes if (key, offsets) not in places]:
                raise BadInputError(f"The index in {self._folder} has no data for the chunk of {key} at {absent[0]}.")
            properties = fields["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            chunks = tuple(Chunk(offsets, sizes, places[key, offsets]) for offsets, sizes in boxes)
            self.tensors[key] = TensorEntry(
                torch_save.TORCH_DTYPES.get(origin_of(dtype)), tuple(fields["size"]), chunks
            )

    def _place(self, info: dict[str, Any]) -> Range:
        file = self._folder.require(info["relative_path"], f"{INDEX} names it")
        place = Range(file, info["offset"], info["offset"] + info["length"])
        if info.get("transform_descriptors"):
            raise BadInputError(f"{file.location} is compressed or encrypted, and ckptflow cannot read it.")
        if place.stop > file.size:
            raise BadInputError(
                f"{file.location} is cut off: it has {file.size} bytes, but {INDEX} needs {place.stop}. "
                "Download or copy it again."
            )
        return place

    def _read_item(self, key: str, place: Range) -> Any:
        return torch_save.read_range(self._folder.storage, place, f"The item of {key} in {place.file.location}")

    def _read_chunk(self, wanted: tuple[str, Chunk]) -> Tensor:
        key, chunk = wanted
        entry, tensor = self.tensors[key], self._read_item(key, chunk.place)
        if not isinstance(tensor, Stored) or (tensor.dtype, tensor.shape) != (entry.dtype, chunk.sizes):
            raise BadInputError(f"{chunk.place.file.location} does not hold the chunk of {key} that {INDEX} describes.")
        if not len(chunk.offsets) == len(chunk.sizes) == len(entry.shape):
            raise BadInputError(f"The chunks of {key} in {self._folder} do not have the axes of the whole tensor.")
        return tensor


def _tile(chunks: Sequence[tuple[Shape, Tensor]], shape: Shape, axis: int, what: str) -> Tensor:
    """Cut at every chunk's edges on this axis, and tile each slab on the axes that remain."""
    if not chunks or (axis == len(shape) and len(chunks) > 1):
        raise BadInputError(
            f"The chunks of {what} {'overlap' if chunks else 'leave a hole'}, so its values are unknown."
        )
    if axis == len(shape):
        return chunks[0][1]
    spans = [(offsets[axis], offsets[axis] + tensor.shape[axis]) for offsets, tensor in chunks]
    edges = sorted({0, shape[axis], *(edge for span in spans for edge in span)})
    if (edges[0], edges[-1]) != (0, shape[axis]):
        raise BadInputError(f"A chunk of {what} lies outside its shape, {shape}.")
    slabs: list[list[tuple[Shape, Tensor]]] = [[] for _ in pairwise(edges)]
    for (offsets, tensor), (start, stop) in zip(chunks, spans, strict=True):
        for at in range(bisect_left(edges, start), bisect_left(edges, stop)):
            slabs[at].append((offsets, tensor.slice(axis, edges[at] - start, edges[at + 1] - start)))
    return concatenate([_tile(slab, shape, axis + 1, what) for slab in slabs], axis)
