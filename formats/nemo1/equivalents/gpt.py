"""NeMo's gpt, classic or on Megatron-Core, and the families that compute the same."""

from dataclasses import replace

from ....errors import BadInputError, some
from ....model import Architecture, Checkpoint, Config, Naming, Rule, rename
from ....model.architecture import TANH_GELU
from ....model.families import FAMILIES, plainest, portable_architecture, write_config
from ....model.naming import canonical
from ...megatron import core
from ...megatron.names import EMBEDDING, HEAD, MEGATRON_CORE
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
TRAINING_SETTINGS = ("model_type", "attention_dropout")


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


def _architecture(model: NemoModel, vocab_size: int) -> Architecture:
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
    return Architecture.of(core.read_facts(fields) | {"model_type": "llama", "vocab_size": vocab_size})


def describe(model: NemoModel, vocab_size: int, family: str | None) -> Config:
    architecture = _architecture(model, vocab_size)
    if not family and (found := plainest(architecture)):
        return write_config(found)
    closest = FAMILIES[family] if family else min(FAMILIES.values(), key=lambda each: len(each.misfits(architecture)))
    if not (misfits := closest.misfits(architecture)):
        return write_config(replace(architecture, model_type=closest.model_type))
    listed = some(f"{name} = {getattr(architecture, name)}" for name in misfits)
    start = f"--model-type {family} does not fit: it" if family else f"The closest family, {closest.model_type},"
    raise BadInputError(f"{start} cannot have {listed}.")


def essentials(config: Config) -> Config:
    architecture = portable_architecture(config)
    free = [
        *TRAINING_SETTINGS,
        *(["max_position_embeddings"] if architecture.position_embedding_type == "rope" else []),
    ]
    return {name: value for name, value in vars(architecture).items() if name not in free}


def write_fields(config: Config) -> Config:
    """As near as NeMo 1 gets. The caller refuses a model that these fields do not give back."""
    architecture = portable_architecture(config)
    is_classic, scaling = architecture.position_embedding_type == "learned_absolute", architecture.rope_scaling
    gated = "fast-swiglu" if architecture.hidden_act == "silu" else "fast-geglu"
    plain = "squared-relu" if architecture.hidden_act == "relu2" else "gelu"
    kinds = (
        name for name, norm in NORMS.items() if norm == (architecture.normalization, architecture.zero_centered_norm)
    )
    fields = {
        "mcore_gpt": not is_classic,
        "num_layers": architecture.num_hidden_layers,
        "hidden_size": architecture.hidden_size,
        "ffn_hidden_size": architecture.intermediate_size,
        "num_attention_heads": architecture.num_attention_heads,
        "kv_channels": architecture.head_dim,
        "encoder_seq_length": architecture.max_position_embeddings,
        "max_position_embeddings": architecture.max_position_embeddings,
        "normalization": next(kinds, "rmsnorm"),
        "layernorm_epsilon": architecture.rms_norm_eps,
        "activation": gated if architecture.gated_mlp else plain,
        "openai_gelu": architecture.hidden_act == TANH_GELU,
        "bias": architecture.mlp_bias,
        "position_embedding_type": architecture.position_embedding_type,
        "share_embeddings_and_output_weights": architecture.tie_word_embeddings,
        "attention_dropout": architecture.attention_dropout,
        "hidden_dropout": config.get("resid_pdrop", 0.0),
        "init_method_std": config.get("initializer_range", 0.02),
        "apply_query_key_layer_scaling": False,
        "bias_activation_fusion": False,
        "bias_dropout_add_fusion": False,
    }
    rotary = {
        "num_query_groups": architecture.num_key_value_heads,
        "rotary_base": core.whole(architecture.rope_theta),
        "rotary_percentage": architecture.partial_rotary_factor,
        "seq_len_interpolation_factor": scaling.factor if scaling and scaling.kind == "linear" else None,
    }
    if architecture.num_experts or architecture.kv_lora_rank:
        raise BadInputError("ckptflow writes no experts and no latent attention to a .nemo. Try --to nemo2.")
    if scaling and scaling.kind != "linear":
        raise BadInputError(f"The config's rope_scaling is {scaling}, and NeMo 1 has only linear. Try --to nemo2.")
    return fields if is_classic else fields | rotary


def _naming(model: NemoModel) -> Naming:
    def mcore(architecture: Architecture) -> list[Rule]:
        return [replace(rule, name=f"model.{rule.name}") for rule in MEGATRON_CORE.rules(architecture)]

    def classic(architecture: Architecture) -> list[Rule]:
        layer = "encoder.layers.{layer}."
        names: dict[str, tuple[str, ...]] = {
            "embedding.word_embeddings": ("embedding",),
            "embedding.position_embeddings": ("position_embedding",),
            "encoder.final_layernorm": ("final_norm",),
            "output_layer": ("head",),
            f"{layer}input_layernorm": ("attention_norm",),
            f"{layer}self_attention.dense": ("attention_output",),
            f"{layer}post_attention_layernorm": ("mlp_norm",),
            f"{layer}mlp.dense_4h_to_h": ("down",),
            f"{layer}mlp.dense_h_to_4h": ("gate", "up") if architecture.gated_mlp else ("up",),
        }
        if architecture.gated_mlp and not model.top.activation.startswith("fast-"):
            names |= {f"{layer}mlp.dense_h_to_4h": ("gate",), f"{layer}mlp.dense_h_to_4h_2": ("up",)}
        fused = f"{CLASSIC}{layer}self_attention.query_key_value.{{parameter}}"
        rules = [Rule(f"{CLASSIC}{name}.{{parameter}}", modules) for name, modules in names.items()]
        groups = 1 if model.is_legacy() else architecture.num_attention_heads
        return [*rules, Rule(fused, ("query", "key", "value"), groups)]

    return Naming("NeMo 1 gpt", mcore if model.is_mcore else classic)


def _moved(checkpoint: Checkpoint, target: Naming) -> Checkpoint:
    architecture = portable_architecture(checkpoint.config)
    checkpoint = canonical(checkpoint, architecture)
    tables = {"embedding": EMBEDDING, "head": HEAD}
    names = {checkpoint.naming.name_of(module, architecture): target.name_of(module, architecture) for module in tables}
    padding = tuple(replace(item, name=names[item.name]) for item in checkpoint.padding if item.name in names)
    return replace(rename(checkpoint, target), padding=padding)


def enter(checkpoint: Checkpoint, model: NemoModel) -> tuple[Checkpoint, NemoModel]:
    return _moved(checkpoint, _naming(model)), model


def leave(checkpoint: Checkpoint, model: NemoModel) -> Checkpoint:
    return _moved(replace(checkpoint, naming=_naming(model)), MEGATRON_CORE)
