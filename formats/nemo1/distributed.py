"""A distributed checkpoint, zarr or torch_dist, among the members of an archive or the files of a folder."""

import re
from collections.abc import Mapping

from ...containers import json_text, limits
from ...containers.dcp import dcp_reader, zarr
from ...errors import BadInputError
from ...model import Dropped
from ...storage import Folder, Range, Storage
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
    stated = f"{BACKENDS} in {where}"
    backend = json_text.parse_object(limits.CONFIG.read(storage, files[BACKENDS], stated), stated).get(
        "sharded_backend"
    )
    if backend == "zarr":
        keys = sorted({path.partition("/")[0] for path in files if "/" in path})
        stored = _read_zarr(storage, files, [key for key in keys if not _drop_rule(key)], where)
    elif backend == "torch_dist":
        reader = _ShardReader(storage, files, where)
        keys = sorted({key.partition("/")[0] for key in (*reader.tensors, *reader.objects)})
        if odd := [key for key in reader.objects if not _drop_rule(key)]:
            raise BadInputError(f"{odd[0]} in {where} is a pickled object, for which ckptflow has no rule.")
        stored = reader.read_tensors([key for key in reader.tensors if not _drop_rule(key)])
    else:
        raise BadInputError(f"{where} has the sharded_backend {backend!r:.80}. ckptflow reads zarr and torch_dist.")

    depths = (t.shape[0] for key, t in stored.items() if STACKED.match(WRAPPERS.sub("", key)) and t.shape)
    limits.LAYERS.require(deepest := max(depths, default=0), where)
    limits.TENSORS.require(deepest * sum(bool(STACKED.match(WRAPPERS.sub("", key))) for key in keys), where)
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


class _ShardReader(dcp_reader.DcpFolder):
    """Its files are ranges of others."""

    def __init__(self, storage: Storage, files: Mapping[str, Range], where: str) -> None:
        self._ranges = files
        super().__init__(Folder(storage, where))

    def _require(self, path: str, why: str) -> Range:
        if not (place := self._ranges.get(path)):
            raise BadInputError(f"{self._folder}/{path} is missing, but {why}. Download or copy the checkpoint again.")
        return place
