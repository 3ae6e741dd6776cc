"""NeMo's gpt, classic or on Megatron-Core, and the families that compute the same."""

from dataclasses import replace
from typing import Any

from ....errors import BadInputError, some
from ....families.common.frameworks import whole, without
from ....families.common.hugging_face import by_name, by_role
from ....families.common.registry import all_families, family_named, family_of, plainest, portable_model
from ....model import Checkpoint, Config, Facts, Model, Naming, Rule
from ....model.blocks.base import NEUTRAL
from ....model.blocks.mlp import TANH_GELU
from ....model.rules import fused, modules, under
from ....model.structure import Place
from ...megatron import core
from ...megatron.names import IN_MEMORY
from ..model import Choices, NemoModel
from ..rules import CLASSIC

NORMS = {"layernorm": ("LayerNorm", False), "layernorm1p": ("LayerNorm", True), "rmsnorm": ("RMSNorm", False)}
ACTIVATIONS = {"gelu": "gelu", "geglu": "gelu", "swiglu": "silu", "reglu": "relu", "squared-relu": "relu2"}
PLAIN_LAYERS = ("", "megatron_gpt", "te_gpt", "megatron_llama", "megatron_gpt_full_te_layer_autocast")
# For each field: NeMo's default, and then the values that another format can express.
CLASSIC_FIELDS: Choices = {
    "transformer_block_type": ("pre_ln", "pre_ln"),
    "normalize_attention_scores": (True, True),
    "attention_type": ("multihead", "multihead"),
    "headscale": (False, False),
    "num_moe_experts": (1, 0, 1),
}
MCORE_FIELDS: Choices = {"name": ("", *PLAIN_LAYERS), "drop_layers": ([], [])}
SHARED_FIELDS: Choices = {
    "position_embedding_type": ("learned_absolute", "learned_absolute", "rope"),
    "apply_embedding_scaling": (False, False),
}


def activation(model: NemoModel, side: str = "") -> str:
    """The function that is really applied. Fused kernels use the tanh form of GELU."""
    section, is_mcore = model.section(side), model.is_mcore
    stated = section.activation
    if not (function := ACTIVATIONS.get(stated.removeprefix("fast-"))):
        raise BadInputError(f"The NeMo config has {section.prefix}activation = {stated!r}, which no other format has.")
    is_fused = function == "gelu" and section.get("bias_activation_fusion", section.get("bias_gelu_fusion", True))
    if is_fused or (section.get("openai_gelu", False) and (model.is_from_release_2 or not is_mcore)):
        return TANH_GELU
    return "gelu" if section.get("onnx_safe", False) and not is_mcore else function


def _norm(model: NemoModel) -> tuple[str, bool]:
    """Its kind, and whether what is stored is the gain minus 1."""
    stated = model.top.get("normalization", "layernorm")
    if not (norm := NORMS.get(stated.lower())):
        raise BadInputError(f"The NeMo config has normalization = {stated!r}, which is unknown.")
    if norm[1] or not (model.is_mcore and model.top.get("layernorm_zero_centered_gamma", False)):
        return norm
    if not model.is_from_release_2:
        raise BadInputError(
            "The NeMo config has layernorm_zero_centered_gamma = true, which NeMo 1.23 ignores and later releases "
            "heed. Give a YAML file with --config that sets it to false, or sets nemo_version to 2.0.0."
        )
    return norm[0], True


def _facts(model: NemoModel, vocab_size: int) -> Facts:
    top = model.top
    top.require((MCORE_FIELDS if model.is_mcore else CLASSIC_FIELDS) | SHARED_FIELDS, "a Hugging Face model")
    norm = _norm(model)
    positions = top.get("position_embedding_type", "learned_absolute")
    lengths = ["encoder_seq_length", "max_position_embeddings"][:: 1 if model.is_mcore or positions == "rope" else -1]
    fields = model.fields if model.is_mcore else {name: top.size(name) for name in ("num_layers", "hidden_size")}
    fields = fields | {
        "num_attention_heads": top.size("num_attention_heads"),
        "num_query_groups": (model.is_mcore and top.get("num_query_groups", 0)) or None,
        "ffn_hidden_size": top.get("ffn_hidden_size", 0) or None,
        "kv_channels": top.head_size,
        "max_position_embeddings": top.get(lengths[0], 0) or top.size(lengths[1]),
        "layernorm_epsilon": top.get("layernorm_epsilon", 1e-5),
        "normalization": norm[0],
        "layernorm_zero_centered_gamma": norm[1],
        "share_embeddings_and_output_weights": model.has_tied_head,
        "position_embedding_type": positions,
        "rotary_base": top.get("rotary_base", 10000.0),
        "rotary_percent": top.get("rotary_percentage", 1.0),
        "seq_len_interpolation_factor": top.get("seq_len_interpolation_factor", 0.0) or None,
        "rope_scaling": model.is_mcore and top.get("scale_positional_embedding", False),
        "rope_scaling_factor": top.get("scale_factor", 8.0),
        "add_bias_linear": top.get("bias", True),
        "add_qkv_bias": model.is_mcore and top.get("qkv_bias", top.get("add_qkv_bias", False)),
        "attention_dropout": top.get("attention_dropout", 0.1),
        "gated_linear_unit": top.activation.endswith("glu"),
        "activation_func": activation(model),
        "bias_activation_fusion": False,
        "apply_residual_connection_post_layernorm": False,
    }
    fields |= top.get("mcore_customization_config", {}) if model.is_mcore else {}
    return Facts.of(core.read_facts(fields) | {"vocab_size": vocab_size})


def describe(model: NemoModel, vocab_size: int, family: str | None) -> Config:
    facts = _facts(model, vocab_size)
    dense = (each for each in all_families() if each.plainness and not each.key("num_experts"))
    closest = (
        family_named(family) if family else plainest(facts) or min(dense, key=lambda each: len(each.misfits(facts)))
    )
    if not (misfits := closest.misfits(facts)):
        return closest.write(facts)
    listed = some(map(facts.quote, misfits))
    start = f"--model-type {family} does not fit: it" if family else f"The closest family, {closest.model_type},"
    raise BadInputError(f"{start} cannot have {listed}.")


def essentials(config: Config) -> Config:
    facts = portable_model(config).facts
    free = ["attention_dropout", *["max_position_embeddings"] * (facts.position_embedding_type == "rope")]
    return without(NEUTRAL | facts, *free)


def write_fields(config: Config) -> Config:
    """As near as NeMo 1 gets. The caller refuses a model that these fields do not give back."""
    facts = portable_model(config).facts
    if family_of(config).text:
        raise BadInputError("A .nemo has no place for a vision tower. Try --to bridge.")
    is_classic, scaling = facts.position_embedding_type == "learned_absolute", facts.rope_scaling
    gated = "fast-swiglu" if facts.hidden_act == "silu" else "fast-geglu"
    plain = "squared-relu" if facts.hidden_act == "relu2" else "gelu"
    kinds = (name for name, norm in NORMS.items() if norm == (facts.normalization, facts.zero_centered_norm))
    fields = {
        "mcore_gpt": not is_classic,
        "num_layers": facts.num_hidden_layers,
        "hidden_size": facts.hidden_size,
        "ffn_hidden_size": facts.intermediate_size,
        "num_attention_heads": facts.num_attention_heads,
        "kv_channels": facts.head_dim,
        "encoder_seq_length": facts.max_position_embeddings,
        "max_position_embeddings": facts.max_position_embeddings,
        "normalization": next(kinds, "rmsnorm"),
        "layernorm_epsilon": facts.rms_norm_eps,
        "activation": gated if facts.gated_mlp else plain,
        "openai_gelu": facts.hidden_act == TANH_GELU,
        "bias": facts.mlp_bias,
        "position_embedding_type": facts.position_embedding_type,
        "share_embeddings_and_output_weights": facts.tie_word_embeddings,
        "attention_dropout": facts.attention_dropout,
        "hidden_dropout": config.get("resid_pdrop", 0.0),
        "init_method_std": config.get("initializer_range", 0.02),
        "apply_query_key_layer_scaling": False,
        "bias_activation_fusion": False,
        "bias_dropout_add_fusion": False,
    }
    rotary = {
        "num_query_groups": facts.num_key_value_heads,
        "rotary_base": whole(facts.rope_theta),
        "rotary_percentage": facts.partial_rotary_factor,
        "seq_len_interpolation_factor": scaling.factor if scaling and scaling.kind == "linear" else None,
    }
    if facts.num_experts or facts.kv_lora_rank:
        raise BadInputError("ckptflow writes no experts and no latent attention to a .nemo. Try --to nemo2.")
    if scaling and scaling.kind != "linear":
        raise BadInputError(f"The config's rope_scaling is {scaling}, and NeMo 1 has only linear. Try --to nemo2.")
    return fields if is_classic else fields | rotary


def _naming(model: NemoModel) -> Naming:
    def mcore(own: Model, place: Place) -> list[Rule]:
        return under("model.", IN_MEMORY.rules(own, place) if IN_MEMORY.rules else ())

    is_apart = model.top.activation.endswith("glu") and not model.top.activation.startswith("fast-")
    heads = None if model.is_legacy() else "num_attention_heads"
    together = fused("mlp", "mlp.dense_h_to_4h", "gate", "up")
    in_layer = [
        *modules("attention", norm="input_layernorm", output="self_attention.dense"),
        fused("attention", "self_attention.query_key_value", "query", "key", "value", by=heads),
        *modules("mlp", norm="post_attention_layernorm", down="mlp.dense_4h_to_h"),
        *(modules("mlp", "mlp.dense_h_to_", gate="4h", up="4h_2") if is_apart else [together]),
    ]
    classic = [
        *modules("embedding", "embedding.", tokens="word_embeddings", positions="position_embeddings"),
        *under("encoder.layers.{layer}.", in_layer),
        *modules("head", norm="encoder.final_layernorm", tokens="output_layer"),
    ]
    return Naming("NeMo 1 gpt", mcore if model.is_mcore else lambda _model, _place: under(CLASSIC, classic))


def enter(checkpoint: Checkpoint[Any], model: NemoModel) -> tuple[Checkpoint, NemoModel]:
    return by_name(checkpoint, _naming(model)), model


def leave(checkpoint: Checkpoint, model: NemoModel) -> Checkpoint[Any]:
    return by_role(replace(checkpoint, naming=_naming(model)))
