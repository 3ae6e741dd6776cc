"""A run in a torch_dist checkpoint, whose optimizer state is whole tensors, grids of flat blocks, or flat buckets."""

import math
import re
from dataclasses import replace
from functools import partial

from ....containers.torch.pickle_reader import fields_of
from ....errors import BadInputError, some
from ....families.common.frameworks import Fields
from ....model import Checkpoint, Layout, Role
from ....model.checkpoint import MASTER, STATE_KINDS, SavedRun
from ....tensors import Tensor, concatenate
from ....tensors.expressions import Shape
from ....tensors.operations.flat import unflattened
from ....tensors.operations.stacked import entries
from ..torch_dist import RESHARDABLE, DistWeights, unstacked
from . import carried, from_buckets

FORM = "param_state_sharding_type"
GRIDS, BUCKETS = "fully_sharded_model_space", "dp_reshardable"
STATE_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
ENTRY_KEY = re.compile(r"((?:chained_\d+\.)?optimizer\.distributed\.dp_group_idx_\d+)\.(optimizer|grad_scaler)/.+")


def saved_run(weights: DistWeights, layout: Layout) -> SavedRun | None:
    if not weights.common.get("optimizer"):
        return None
    own = carried.entries_of(weights.common["optimizer"])
    form, layouts = str(own[0].get(FORM, "not distributed")), None
    if form == RESHARDABLE:
        experts = ", with EP above 1 or ETP other than TP" if len(own) > 1 else ", with EP 1 and ETP equal to TP"
        layouts = "any TP, PP and DP" + experts * bool(layout.etp)
    elif form == GRIDS:
        layouts = "no layout in Core 0.16 or later"
    elif form == BUCKETS:
        layouts = carried.same_sizes(layout)
    return SavedRun(form, layouts, partial(_read, weights, form))


def _read(weights: DistWeights, form: str, checkpoint: Checkpoint[Role]) -> Checkpoint[Role]:
    args, own = fields_of(weights.common.get("args")), carried.entries_of(weights.common["optimizer"])
    carried.require_distributed_adam(args)
    if FORM not in own[0]:
        raise BadInputError(carried.NOT_DISTRIBUTED)
    if form not in (RESHARDABLE, GRIDS, BUCKETS):
        raise BadInputError(
            f"The optimizer's state is saved as {form:.60}. ckptflow reads {some((BUCKETS, RESHARDABLE, GRIDS))}."
        )
    if form == BUCKETS:
        carried.require_chain(own, checkpoint.layout)
        stored, state = from_buckets.read(weights, checkpoint, args)
        own = _entries_in_index(weights)
    else:
        stored, state = weights.checkpoint, _keyed_like_weights(weights)
    return carried.with_run(checkpoint, stored, state, carried.progress_of(weights.folder, weights.common, own), args)


def _entries_in_index(weights: DistWeights) -> list[Fields]:
    found: dict[str, Fields] = {}
    keys = [*filter(None, map(ENTRY_KEY.fullmatch, sorted(weights.index.objects)))]
    for key, item in zip(
        keys, weights.folder.read_headers(lambda key: weights.index.read_object(key[0]), keys), strict=True
    ):
        found.setdefault(key[1], {})[key[2]] = item[0] if isinstance(item, list) and item else None
    return [*found.values()]


def _keyed_like_weights(weights: DistWeights) -> dict[str, Checkpoint]:
    index, found = weights.index, {kind: dict[str, Tensor]() for kind in STATE_KINDS}
    keys = {key: match.groups() for key in index.tensors if (match := STATE_KEY.fullmatch(key))}
    for key, tensor in index.read_tensors(keys).items():
        kind, name = keys[key]
        if (own := found.get(MASTER if kind == "fp32_param" else kind)) is None or name in own:
            raise BadInputError(f"The optimizer has {key}, which is no part of Adam's state, or is there twice.")
        shape = index.tensors[name].shape if name in index.tensors else tensor.shape
        own[name] = _from_grid(key, tensor, shape) if len(tensor.shape) == len(shape) + 1 else tensor
    return {kind: replace(weights.checkpoint, tensors=unstacked(own, weights.folder)) for kind, own in found.items()}


def _from_grid(key: str, tensor: Tensor, shape: Shape) -> Tensor:
    """Core 0.12 counts blocks on each of the weight's axes, and has a block's values on one more."""
    grid = tensor.shape[:-1]
    block = tuple(length // max(count, 1) for length, count in zip(shape, grid, strict=True))
    if not tensor.count or math.prod(block) != tensor.shape[-1] or tensor.count != math.prod(shape):
        raise BadInputError(f"{key} has the shape {[*tensor.shape]}, which is no grid over its weight's, {[*shape]}.")

    def whole(part: Tensor, axis: int) -> Tensor:
        if axis == len(grid):
            return unflattened(part, block)
        return concatenate([whole(entry, axis + 1) for entry in entries(part)], axis)

    return whole(tensor, 0)
