"""The layout of a new `torch.save` file."""

from typing import Any

from ...tensors import DType, Tensor
from ...tensors.expressions import dense_strides
from ..segments import Segment
from . import pickle_writer, zip_layout
from .pickle_writer import Call, Global, Persistent
from .torch_save import REBUILD_TYPED, REBUILD_UNTYPED, STORAGE_CLASSES, UNTYPED_STORAGE

EMPTY_FILE_BOUND = 800
ENTRY_BOUND = 450


def layout(value: Any, *, keep_ties: bool = False) -> list[Segment]:
    """The file that `torch.load` turns into `value`: plain data, lazy tensors and `pickle_writer`'s objects.

    With `keep_ties`, tensors that are the same bytes of the source share one storage.
    """
    storages: list[Tensor] = []
    keys: dict[Tensor, int] = {}

    def reduce(tensor: Tensor) -> Call:
        kind = STORAGE_CLASSES.get(tensor.dtype)
        count = tensor.count if kind else tensor.nbytes
        key = keys.setdefault(tensor, len(storages)) if keep_ties and any(tensor.ranges()) else len(storages)
        if key == len(storages):
            storages.append(tensor)
        data = Persistent(("storage", Global(kind or UNTYPED_STORAGE), str(key), "cpu", count))
        args = (data, 0, tensor.shape, dense_strides(tensor.shape), False, Call("collections.OrderedDict"))
        return Call(REBUILD_TYPED, args) if kind else Call(REBUILD_UNTYPED, (*args, dtype_global(tensor.dtype)))

    entries: dict[str, bytes | Tensor] = {"data.pkl": pickle_writer.dump(value, reduce), "byteorder": b"little"}
    entries |= {f"data/{key}": tensor if tensor.count else b"" for key, tensor in enumerate(storages)}
    entries["version"] = b"3\n"
    return zip_layout.layout({f"archive/{name}": content for name, content in entries.items()})


def size_bound(name: str, tensor: Tensor) -> int:
    """The most that an entry of a flat dictionary adds to a file: its data, its pickle and its zip records."""
    return tensor.nbytes + len(name.encode()) + 22 * len(tensor.shape) + ENTRY_BOUND


def dtype_global(dtype: DType) -> Global:
    return Global(f"torch.{dtype.torch_name}")
