"""A distributed checkpoint, zarr or torch_dist, among the members of an archive or the files of a folder."""

import re
from collections.abc import Mapping
from typing import Any

from ...containers import dcp, json_text, zarr
from ...errors import BadInputError
from ...models import Dropped
from ...storage import File, Folder, Range, Storage
from ...tensors import Tensor, interleave
from ..megatron.names import EXTRA_STATE_RULE, TRAINING_STATE_RULE
from .merging import WRAPPERS, Whole
from .rules import EXTRA_STATE

BACKENDS, COMMON = "metadata.json", "common.pt"
LAYERS = "model.decoder.layers."
STACKED = re.compile(rf"{re.escape(LAYERS)}(\D.*)")


def read(storage: Storage, files: Mapping[str, Range], where: str) -> tuple[Whole, list[Dropped]]:
    if BACKENDS not in files:
        raise BadInputError(f"{where} has no {BACKENDS}, which NeMo writes when a checkpoint is complete.")
    backend = json_text.parse_object(_content(storage, files[BACKENDS]), f"{BACKENDS} in {where}").get(
        "sharded_backend"
    )
    if backend == "zarr":
        keys = sorted({path.partition("/")[0] for path in files if "/" in path})
        stored = _read_zarr(storage, files, [key for key in keys if not _drop_rule(key)], where)
    elif backend == "torch_dist":
        reader = _Reader(_Members(storage, files, where))
        keys = sorted({key.partition("/")[0] for key in (*reader.tensors, *reader.objects)})
        if odd := [key for key in reader.objects if not _drop_rule(key)]:
            raise BadInputError(f"{odd[0]} in {where} is a pickled object, for which ckptflow has no rule.")
        stored = reader.read_tensors([key for key in reader.tensors if not _drop_rule(key)])
    else:
        raise BadInputError(f"{where} has the sharded_backend {backend!r}. ckptflow reads zarr and torch_dist.")

    whole = Whole()
    for key, tensor in stored.items():
        name = WRAPPERS.sub("", key)
        if (match := STACKED.fullmatch(name)) and tensor.shape:
            whole.tensors |= {f"{LAYERS}{at}.{match[1]}": tensor.index(at) for at in range(tensor.shape[0])}
        else:
            whole.tensors[name] = tensor
    layers = max((tensor.shape[0] for key, tensor in stored.items() if STACKED.match(key) and tensor.shape), default=0)
    for name in (key for key in keys if _drop_rule(key) == EXTRA_STATE_RULE):  # NeMo must find the names again
        match = STACKED.fullmatch(name)
        whole.extra_state |= dict.fromkeys([f"{LAYERS}{at}.{match[1]}" for at in range(layers)] if match else [name])
    whole.holders = dict.fromkeys(whole.tensors, where)
    return whole, [Dropped(key, rule) for key in keys if (rule := _drop_rule(key))]


def _drop_rule(key: str) -> str | None:
    return TRAINING_STATE_RULE if key.startswith("optimizer") else EXTRA_STATE_RULE if EXTRA_STATE in key else None


def _content(storage: Storage, place: Range) -> bytes:
    return storage.read(place.file, place.start, place.size)


def _read_zarr(storage: Storage, files: Mapping[str, Range], keys: list[str], where: str) -> dict[str, Tensor]:
    if lost := [key for key in keys if f"{key}/{zarr.DESCRIPTION}" not in files]:
        raise BadInputError(f"{lost[0]} in {where} has no {zarr.DESCRIPTION} (copies often skip hidden files).")
    arrays = {key: zarr.read(storage, files, key, where) for key in keys}
    tensors = {key: array.tensor for key, array in arrays.items()}
    # A gated linear_fc1 is all gate rows and then all up rows only if each rank saved it as two chunks.
    # Megatron-Core 0.5 saves the bias as one, so that it stays in the ranks' order.
    for key, (tensor, grid) in arrays.items():
        if ".linear_fc1." in key and key.endswith((".weight", ".bias")) and len(grid) > 1:
            second = arrays.get(key.rpartition(".linear_fc1.")[0] + ".linear_fc2.weight")
            if second and tensor.shape[1] == 2 * second.tensor.shape[-1] and grid[1] == second.grid[-1]:
                tensors[key] = interleave(tensor.split(1, grid[1]), 1, 2)
    return tensors


class _Members(Folder):
    """Shows ranges as files, for as long as it takes to parse an index."""

    def __init__(self, storage: Storage, files: Mapping[str, Range], where: str) -> None:
        super().__init__(storage, where)
        self.ranges = files

    def find(self, path: str) -> File | None:
        if not (place := self.ranges.get(path)):
            return None
        if path == dcp.INDEX:
            return self.storage.hold(f"{self}/{path}", _content(self.storage, place))
        return File(f"{self}/{path}", place.size, path)


class _Reader(dcp.Reader):
    def __init__(self, members: _Members) -> None:
        self._ranges = members.ranges
        super().__init__(members)

    def _place(self, info: dict[str, Any]) -> Range:
        within, member = super()._place(info), self._ranges[info["relative_path"]]
        return Range(member.file, member.start + within.start, member.start + within.stop)
