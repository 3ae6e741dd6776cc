"""Where Core, given the same weights and settings, computes something else than transformers."""

from dataclasses import replace
from typing import Any

from ....families.common.registry import all_families, family_of, model_of, portable_model
from ....model import Checkpoint, Facts
from ....storage import Storage
from ...base import MEGATRON_CORE, Reader


def entering(checkpoint: Checkpoint[Any], _storage: Storage, source: Reader) -> Checkpoint[Any]:
    if source.framework == MEGATRON_CORE:
        return checkpoint
    return _with_all_differences(checkpoint, portable_model(checkpoint.config).facts)


def leaving(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    """A model that was only converted goes back to what it was."""
    if checkpoint.obstacle or not checkpoint.is_trained:
        return checkpoint
    model = model_of(checkpoint.config).facts
    if model.normalized_head:
        cause = (
            f"{family_of(checkpoint.config).title} scales each row of its head to unit length, "
            "and this run trained the head without that. "
            f"Give --model-type {all_families()[0].model_type}, which computes the same as the run did."
        )
        checkpoint = checkpoint.risk("different-arithmetic", cause)
    return _with_all_differences(replace(checkpoint, is_trained=False), model)


def _with_all_differences(checkpoint: Checkpoint[Any], model: Facts) -> Checkpoint[Any]:
    """Core's, and those of the classes that the frameworks build on it."""
    if family_of(checkpoint.config).megatron.fixes_post_eps(model) and model.rms_norm_eps != 1e-5:
        checkpoint = checkpoint.warn(
            f"Bridge's and NeMo's epsilon in the norm after a block is 1e-5, and transformers' {model.rms_norm_eps}."
        )
    return with_differences(checkpoint, model)


def with_differences(checkpoint: Checkpoint[Any], model: Facts) -> Checkpoint[Any]:
    for hazard in family_of(checkpoint.config).megatron.hazards(model, "bridge"):
        checkpoint = checkpoint.risk(hazard.name, hazard.cause)
    chosen = model.num_experts_per_tok
    ranked_by = chosen // model.topk_group
    if model.moe_layers and model.n_group > 1 and ranked_by != 2:
        checkpoint = checkpoint.risk(
            "different-arithmetic",
            f"Megatron ranks a group of experts by its best {ranked_by} scores (num_experts_per_tok over topk_group) "
            "and transformers by its best 2, so they choose other experts. No setting of either changes that.",
        )
    if model.moe_layers and chosen == 1 and model.norm_topk_prob and model.scoring_func == "sigmoid":
        checkpoint = checkpoint.risk(
            "different-arithmetic",
            "Megatron weights a single chosen expert by its score, and transformers by 1 (norm_topk_prob).",
        )
    if model.mamba_num_heads and model.mamba_rms_norm and model.rms_norm_eps != 1e-5:
        return checkpoint.warn(f"Megatron's epsilon in Mamba's norm is 1e-5, and transformers' {model.rms_norm_eps}.")
    if model.kv_lora_rank and model.rms_norm_eps != 1e-6:
        return checkpoint.warn("Megatron uses rms_norm_eps in the two latent norms too, and transformers 1e-6.")
    return checkpoint
