"""Lays out a PyTorch distributed checkpoint: its data files and their index."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from ...tensors import DType, Tensor, Zeros
from ...tensors.expressions import SHAPES_REMEMBERED, Shape
from ..segments import Segment, total_size
from ..torch import pickle_writer, torch_layout
from ..torch.pickle_writer import Call, Instance

METADATA = "torch.distributed.checkpoint.metadata"


class Builder:
    """Lays out data files item by item, and then their index."""

    def __init__(self) -> None:
        self.files: dict[str, list[Segment]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)
        self._entries: dict[str, Instance] = {}
        self._places: dict[Instance, Instance] = {}

    def add_chunk(self, file: str, key: str, shape: Shape, offsets: Shape, chunk: Tensor) -> None:
        """`shape` is the whole tensor's. `chunk` may leave out leading axes of length 1."""
        sizes = (1,) * (len(shape) - len(chunk.shape)) + chunk.shape
        if key not in self._entries:
            fields = {"properties": _properties(chunk.dtype), "size": _size(shape), "chunks": []}
            self._entries[key] = Instance(f"{METADATA}.TensorStorageMetadata", fields)
        box = Instance(f"{METADATA}.ChunkStorageMetadata", {"offsets": _size(offsets), "sizes": _size(sizes)})
        self._entries[key].state["chunks"].append(box)
        around, length = _archive_around(chunk.dtype, sizes)
        item = [chunk if isinstance(segment, Tensor) else segment for segment in around]
        self._append(file, {"fqn": key, "offset": _size(offsets)}, item, length)

    def add_object(self, file: str, key: str, item: list[Segment]) -> None:
        """`item` is laid out by `torch_save`, once for all the keys that hold the same value."""
        self._entries[key] = Instance(f"{METADATA}.BytesStorageMetadata")
        self._append(file, {"fqn": key}, item, total_size(item))

    def index(self) -> bytes:
        fields = {"state_dict_metadata": self._entries, "planner_data": None, "storage_data": self._places}
        return pickle_writer.dump(Instance(f"{METADATA}.Metadata", fields | {"storage_meta": None, "version": "1.0.0"}))

    def _append(self, file: str, index: dict[str, Any], item: list[Segment], length: int) -> None:
        info = {"relative_path": file, "offset": self._sizes[file], "length": length}
        key = Instance(f"{METADATA}.MetadataIndex", index | {"index": None})
        self._places[key] = Instance("torch.distributed.checkpoint.filesystem._StorageInfo", info)
        self.files[file] += item
        self._sizes[file] += length


@lru_cache(SHAPES_REMEMBERED)
def _archive_around(dtype: DType, sizes: Shape) -> tuple[list[Segment], int]:
    """Chunks of one shape differ only in their data, for which zeros stand here. Also gives the archive's size."""
    segments = torch_layout.layout(Zeros(dtype, sizes))
    return segments, total_size(segments)


@lru_cache(SHAPES_REMEMBERED)
def _size(shape: Shape) -> Call:
    return Call("torch.Size", (shape,))


def _properties(dtype: DType) -> Instance:
    strided = Call("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Call(f"{METADATA}._MEM_FORMAT_ENCODING", (0,))
    return Instance(
        f"{METADATA}.TensorProperties", (torch_layout.dtype_global(dtype), strided, False, contiguous, False)
    )
