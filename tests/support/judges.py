"""What the library that owns a container reads from a file: the bits of its tensors, or its members, by name."""

import io
import itertools
import json
import math
import pickle
import posixpath
import tarfile
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

from ckptflow.tensors import Tensor, evaluate
from ckptflow.tests.support.damage import read_varint, wire_fields

OF_TENSORS = ("UntypedStorage", "OrderedDict", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
OF_AN_INDEX = ("Size", "_get_layout", "_StorageInfo", "_MEM_FORMAT_ENCODING", "PosixPath", "SavePlan", "StorageMeta")


class _Unpickler(pickle._Unpickler):
    def find_class(self, module, name):
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        if not (
            is_dtype or name in OF_TENSORS + OF_AN_INDEX or module in (dcp.metadata.__name__, dcp.planner.__name__)
        ):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


class _IndexReader(dcp.FileSystemReader):
    """torch's own would call whatever a damaged index names."""

    def read_metadata(self, *_args, **_keywords):
        return _Unpickler(io.BytesIO((self.path / ".metadata").read_bytes())).load()


def tensors_in(saved, storage=None, path=()):
    """Of torch's tensors or of lazy ones: the dtype, shape and bytes of each, by the keys that lead to it."""
    if isinstance(saved, torch.Tensor):
        dense = torch.empty(saved.numel(), dtype=saved.dtype)
        dense.view(saved.shape).copy_(saved.detach())
        return {path: (str(saved.dtype), tuple(saved.shape), dense.view(torch.uint8).numpy().tobytes())}
    if isinstance(saved, Tensor):
        blocks = evaluate([[(0, saved)]], storage.read_into, 1 << 20)
        return {path: (f"torch.{saved.dtype}", saved.shape, b"".join(bytes(block.data) for (block,) in blocks))}
    members = saved.items() if isinstance(saved, dict) else enumerate(saved) if isinstance(saved, list | tuple) else ()
    members = [(key if isinstance(key, str | int) else "any object", item) for key, item in members]
    return {at: bits for key, item in members for at, bits in tensors_in(item, storage, (*path, repr(key))).items()}


def safetensors(path):
    with safe_open(path, "pt") as file:
        return tensors_in({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def torch_save(path):
    """`weights_only` knows only the opcodes that torch writes, so the others are judged by Python's unpickler."""
    try:
        return tensors_in(torch.load(path, weights_only=True, map_location="cpu"))
    except pickle.UnpicklingError:
        module = SimpleNamespace(
            __name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load()
        )
        return tensors_in(torch.load(path, weights_only=False, map_location="cpu", pickle_module=module))


def distributed(folder):
    return tensors_in(distributed_state(folder))


def distributed_state(folder):
    entries = _IndexReader(folder).read_metadata().state_dict_metadata
    state = {
        key: torch.zeros(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(state, storage_reader=_IndexReader(folder), no_dist=True)
    return state


def tar(path):
    with tarfile.open(path) as archive:
        return {posixpath.normpath(item.name): archive.extractfile(item).read() for item in archive if not item.isdir()}


def zarr(folder):
    """By the specification of version 2, since the library is not among the dependencies."""
    stated = json.loads((folder / ".zarray").read_bytes())
    shape, chunk, dtype = stated["shape"], stated["chunks"], np.dtype(stated["dtype"])
    grid = [math.ceil(whole / part) for whole, part in zip(shape, chunk, strict=True)]
    values = np.zeros(np.multiply(grid, chunk), dtype)
    for index in itertools.product(*map(range, grid)):
        content = (folder / (stated.get("dimension_separator") or ".").join(map(str, index))).read_bytes()
        box = tuple(slice(at * size, (at + 1) * size) for at, size in zip(index, chunk, strict=True))
        values[box] = np.frombuffer(content, dtype).reshape(chunk)
    return tensors_in(torch.from_numpy(values[tuple(map(slice, shape))]))


def mindspore(path):
    """By the wire format and MindSpore's schema, since that library needs an environment of its own."""
    found = {}
    for _, record in wire_fields(path.read_bytes()):
        fields = dict(wire_fields(record))
        inner, shape = wire_fields(fields[0x12]), []
        for key, item in inner:
            packed = io.BytesIO(item if key == 0x0A else b"")
            shape += [item] if key == 0x08 else []
            while key == 0x0A and packed.tell() < len(item):
                shape.append(read_varint(packed))
        name, (kind, content) = (repr(fields[0x0A].decode()),), (dict(inner)[key] for key in (0x12, 0x1A))
        if kind != b"str":
            earlier = found[name][2] if name in found else b""
            found[name] = f"torch.{kind.decode().lower()}", tuple(shape), earlier + content
    return found


def sentencepiece(path):
    """By the wire format: the id of each piece."""
    pieces = [dict(wire_fields(item))[0x0A] for key, item in wire_fields(path.read_bytes()) if key == 0x0A]
    return {piece.decode(errors="replace"): at for at, piece in enumerate(pieces)}
