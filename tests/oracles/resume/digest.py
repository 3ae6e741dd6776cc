"""A hash of each whole weight, master weight and moment that the ranks hold. It does not depend on the layout."""

import hashlib
from typing import Any

import torch
from megatron.core import parallel_state as groups
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from megatron.core.utils import unwrap_model

VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


def local_shards(model: list[torch.nn.Module], optimizer: Any | None) -> list[ShardedTensor]:
    metadata = {
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": groups.get_data_parallel_group(with_context_parallel=True),
    }
    state = {index: chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(unwrap_model(model))}
    if optimizer:
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    apply_factories(state)
    return [value for value in nested_values(state) if isinstance(value, ShardedTensor)]


def whole_tensors(model: list[torch.nn.Module], optimizer: Any | None, vocab: int) -> dict[str, torch.Tensor]:
    """Join the shards of all ranks, without the vocabulary's padding. Copies of a shard must be equal."""
    mine = [
        (s.key, s.global_shape, s.global_offset, s.data.detach().float().clone())
        for s in local_shards(model, optimizer)
    ]
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, mine)
    whole: dict[str, torch.Tensor] = {}
    for key, shape, offset, data in (shard for shards in gathered for shard in shards):
        if not data.isfinite().all():
            raise ValueError(f"{key} is not finite at {offset}")
        sizes = (1,) * (len(shape) - data.ndim) + data.shape
        tensor = whole.setdefault(key, torch.full(shape, torch.nan))
        place = tensor[tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))]
        if not (place.isnan() | (place == data)).all():
            raise ValueError(f"two ranks hold different copies of {key} at {offset}")
        place.copy_(data)
    return {key: tensor[:vocab] if key.endswith(VOCABULARY) else tensor for key, tensor in sorted(whole.items())}


def hashes(model: list[torch.nn.Module], optimizer: Any | None, vocab: int) -> dict[str, str]:
    """The first 16 digits of the SHA-256 of each tensor's float32 bytes, by its `fully_reshardable` key."""
    tensors = whole_tensors(model, optimizer, vocab)
    return {key: hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16] for key, tensor in tensors.items()}
