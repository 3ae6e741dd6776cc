"""A model's facts as llama.cpp's keys, and the refusal of those that it would not follow."""

import re
from typing import Any

from gguf import ExpertGatingFuncType, Keys

from ...errors import BadInputError, some
from ...families.common.llama_cpp import Gguf
from ...model import Checkpoint, Facts, Role
from ...model.facts import SIZES
from . import rotary

ALWAYS = (*SIZES, "rope_theta", "rope_scaling", "tie_word_embeddings", "attention_dropout", "qkv_bias")
WINDOW = ("sliding_window", "sliding_layers")
MOST = 512  # layers, and experts
USUAL_EPSILON = 1e-6


def held(checkpoint: Checkpoint[Role], own: Gguf) -> Checkpoint[Role]:
    """With a hazard for what changes only some inputs' results. All else that would differ is refused."""
    facts = checkpoint.known_model.facts
    plain = Facts.of({name: value for name, value in facts.items() if name in (*ALWAYS, *WINDOW) or _holds(own, name)})
    found = [
        *map(facts.quote, facts.differences(plain)),
        *(why for why, holds in own.obstacles(facts).items() if holds),
    ]
    found += [facts.quote(name) for name in ("num_hidden_layers", "num_experts") if facts[name] > MOST]
    if (scaling := facts.rope_scaling) and scaling.kind not in own.rope_kinds:
        found.append(facts.quote("rope_scaling"))
    if _holds(own, WINDOW[0]) and not _period(facts):
        found.append(f"layer_types that do not repeat ({facts.quote('sliding_layers')})")
    if _holds(own, WINDOW[0]) and len(facts.sliding_layers) == facts.num_hidden_layers:
        found.append("layer_types, of which none is full_attention")
    if found:
        raise BadInputError(
            f"llama.cpp's {own.architecture} cannot follow this model's {some(found, 8)}. It would not load the file, "
            "or would compute something else. Choose another format with --to."
        )
    if 0 < (facts.sliding_window or 0) < facts.max_position_embeddings and not _holds(own, WINDOW[0]):
        cause = f"llama.cpp ignores this model's {facts.quote(WINDOW[0])}, and so computes otherwise on longer inputs."
        checkpoint = checkpoint.risk("different-arithmetic", cause)
    for fields in rotary.differences(facts):
        cause = f"llama.cpp does not follow the {fields} of this model's {facts.quote('rope_scaling')}."
        checkpoint = checkpoint.risk("different-arithmetic", cause)
    slight = {
        "rounds the ends of YaRN's ramp, although truncate is false": scaling and scaling.truncate is False,
        f"uses rms_norm_eps in the latent norms too, where transformers has {USUAL_EPSILON}": facts.kv_lora_rank
        and facts.rms_norm_eps != USUAL_EPSILON,
        "takes LongRoPE's long factors whenever its context is longer than the original one": scaling
        and scaling.kind == "longrope",
    }
    return checkpoint.warn(
        *(f"llama.cpp {what}, so its logits differ a little." for what, holds in slight.items() if holds)
    )


def keys(facts: Facts, own: Gguf) -> dict[str, Any]:
    found = {
        Keys.LLM.BLOCK_COUNT: facts.num_hidden_layers,
        Keys.LLM.CONTEXT_LENGTH: facts.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: facts.hidden_size,
        Keys.LLM.FEED_FORWARD_LENGTH: facts.intermediate_size,
        Keys.LLM.VOCAB_SIZE: facts.vocab_size,
        Keys.Attention.HEAD_COUNT: facts.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: facts.num_key_value_heads,
        Keys.Attention.KEY_LENGTH: facts.head_dim,
        Keys.Attention.VALUE_LENGTH: facts.head_dim,
        Keys.Attention.LAYERNORM_RMS_EPS: float(facts.rms_norm_eps),
    }
    if _holds(own, WINDOW[0]):
        found[Keys.Attention.SLIDING_WINDOW] = facts.sliding_window or 0
        found[Keys.Attention.SLIDING_WINDOW_PATTERN] = _period(facts)
    return (
        found | (_expert_keys(facts) if facts.num_experts else {}) | (_latent_keys(facts) if facts.kv_lora_rank else {})
    )


def _expert_keys(facts: Facts) -> dict[str, Any]:
    found = {
        Keys.LLM.EXPERT_COUNT: facts.num_experts,
        Keys.LLM.EXPERT_USED_COUNT: facts.num_experts_per_tok,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: facts.moe_intermediate_size,
    }
    if facts.n_group > 1:
        found |= {Keys.LLM.EXPERT_GROUP_COUNT: facts.n_group, Keys.LLM.EXPERT_GROUP_USED_COUNT: facts.topk_group}
    if facts.scoring_func == "sigmoid":
        found |= {
            Keys.LLM.EXPERT_GATING_FUNC: ExpertGatingFuncType.SIGMOID.value,
            Keys.LLM.EXPERT_WEIGHTS_NORM: facts.norm_topk_prob,
            Keys.LLM.EXPERT_WEIGHTS_SCALE: float(facts.routed_scaling_factor),
            Keys.LLM.EXPERT_SHARED_COUNT: facts.shared_intermediate_size // facts.moe_intermediate_size,
            Keys.LLM.LEADING_DENSE_BLOCK_COUNT: min(facts.moe_layers, default=facts.num_hidden_layers),
        }
    return found


def _latent_keys(facts: Facts) -> dict[str, Any]:
    """llama.cpp attends to the latent state itself, as one wide head."""
    return {
        Keys.Attention.HEAD_COUNT_KV: 1,
        Keys.Attention.KEY_LENGTH: facts.kv_lora_rank + facts.qk_rope_head_dim,
        Keys.Attention.VALUE_LENGTH: facts.kv_lora_rank,
        Keys.Attention.KEY_LENGTH_MLA: facts.head_dim,
        Keys.Attention.VALUE_LENGTH_MLA: facts.v_head_dim,
        Keys.Attention.Q_LORA_RANK: facts.q_lora_rank or 0,
        Keys.Attention.KV_LORA_RANK: facts.kv_lora_rank,
    }


def _holds(own: Gguf, fact: str) -> bool:
    return bool(re.fullmatch(own.holds, fact))


def _period(facts: Facts) -> int | None:
    """The last layer of each period sees all tokens, and the others have the window."""
    layers = range(facts.num_hidden_layers)
    period = 1 + next((layer for layer in layers if layer not in facts.sliding_layers), len(layers))
    return period if facts.sliding_layers == tuple(layer for layer in layers if (layer + 1) % period) else None
