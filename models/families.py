"""The model families that can move between formats, each declared as data, and their configs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import BadInputError, some
from .architecture import Architecture, Config, RopeScaling


@dataclass(frozen=True)
class Family:
    """`defaults` are transformers' values for absent fields. `fixed` fields change the output but have no role in
    an `Architecture`, so a model moves between formats only if each is absent, null or has the value given here.
    """

    model_type: str
    model_class: str
    modules: Mapping[str, str]
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any]


LLAMA = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    modules={
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{layer}.input_layernorm",
        "query": "model.layers.{layer}.self_attn.q_proj",
        "key": "model.layers.{layer}.self_attn.k_proj",
        "value": "model.layers.{layer}.self_attn.v_proj",
        "attention_output": "model.layers.{layer}.self_attn.o_proj",
        "mlp_norm": "model.layers.{layer}.post_attention_layernorm",
        "gate": "model.layers.{layer}.mlp.gate_proj",
        "up": "model.layers.{layer}.mlp.up_proj",
        "down": "model.layers.{layer}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    defaults={
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0.0,
    },
    fixed={
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "is_causal": True,
        "use_bidirectional_attention": False,
        "sliding_window": None,
        "attention_chunk_size": None,
        "per_layer_config": None,
        "quantization_config": None,
        "compression_config": None,
    },
)

FAMILIES = {family.model_type: family for family in (LLAMA,)}


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise BadInputError(
            f"The config's model_type is {model_type!r}, and only {some(FAMILIES)} models can move between formats. "
            "Other Hugging Face models can be cut, cast and re-split with --to hf."
        )
    return FAMILIES[model_type]


def check_field_types(config: Config) -> None:
    """For the fields that are looked into whatever the family."""
    for name, kind in (("architectures", list), ("auto_map", dict), ("layer_types", list)):
        value = config.get(name) or kind()
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in value):
            raise BadInputError(f"The config's {name} must be a {kind.__name__} of names, not {value!r:.80}.")


def follows_family(config: Config) -> bool:
    """Whether the tensors must be those of a known family: not quantised, and with no code or head of their own."""
    quantised = config.get("quantization_config") or config.get("compression_config")
    return str(config.get("model_type")) in FAMILIES and not quantised and not _foreign_fields(config)


def portable_architecture(config: Config) -> Architecture:
    """The architecture, provided that it says all that the config does about the model's output."""
    check_field_types(config)
    stated = config | _rope_fields(config)
    if stated.get("hidden_act") == "swish":  # another name for the same function
        stated["hidden_act"] = "silu"
    unsupported = _foreign_fields(config)
    unsupported += [name for name, value in family_of(config).fixed.items() if stated.get(name) not in (None, value)]
    if any(kind != "full_attention" for kind in config.get("layer_types") or ()):
        unsupported.append("layer_types")
    if unsupported:
        found = some(f"{name} = {stated[name]!r:.80}" for name in unsupported)
        raise BadInputError(f"The config has {found}, which changes the model and cannot be carried to another format.")
    return read_architecture(config)


def read_architecture(config: Config) -> Architecture:
    family, rope = family_of(config), _rope_fields(config)
    stated = {**family.defaults, **{key: value for key, value in (config | rope).items() if value is not None}}
    hidden, heads = _size(stated, "hidden_size"), _size(stated, "num_attention_heads")
    stated = {"num_key_value_heads": heads, "head_dim": hidden // heads} | stated
    if heads % _size(stated, "num_key_value_heads"):
        raise BadInputError(f"The config's num_key_value_heads does not divide its {heads} attention heads.")
    return Architecture(
        model_type=family.model_type,
        num_hidden_layers=_size(stated, "num_hidden_layers"),
        hidden_size=hidden,
        intermediate_size=_size(stated, "intermediate_size"),
        num_attention_heads=heads,
        num_key_value_heads=_size(stated, "num_key_value_heads"),
        head_dim=_size(stated, "head_dim"),
        vocab_size=_size(stated, "vocab_size"),
        max_position_embeddings=_size(stated, "max_position_embeddings"),
        rms_norm_eps=_number(stated, "rms_norm_eps"),
        rope_theta=_number(stated, "rope_theta"),
        rope_scaling=_rope_scaling(config, rope),
        tie_word_embeddings=_flag(stated, "tie_word_embeddings"),
        attention_bias=_flag(stated, "attention_bias"),
        mlp_bias=_flag(stated, "mlp_bias"),
        attention_dropout=_number(stated, "attention_dropout"),
    )


def write_config(architecture: Architecture) -> Config:
    """In the spelling of transformers 4, which version 5 reads too. Version 4 would ignore the newer one."""
    family = FAMILIES[architecture.model_type]
    config: Config = asdict(architecture)
    config.update(architectures=[family.model_class], hidden_act=family.fixed["hidden_act"])
    if scaling := config["rope_scaling"]:
        scaling["rope_type"] = scaling.pop("kind")
        config["rope_scaling"] = {key: value for key, value in scaling.items() if value is not None}
    return dict(sorted(config.items()))


def _foreign_fields(config: Config) -> list[str]:
    """Fields which say that the model is built by another class than the family's."""
    model_class = family_of(config).model_class
    classes, own_code = config.get("architectures") or [], config.get("auto_map") or {}
    found = {
        "architectures": any(str(name).lower() != model_class.lower() for name in classes),
        "auto_map": any(str(name).startswith("AutoModel") for name in own_code),
    }
    return [name for name, foreign in found.items() if foreign]


def _rope_fields(config: Config) -> Config:
    """As in transformers, a `rope_scaling` that is not empty replaces `rope_parameters`."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(name) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise BadInputError(f"The config's {name} must be one flat object, not {rope!r:.80}.")
    return rope


def _rope_scaling(config: Config, rope: Config) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        return RopeScaling(kind, _number(rope, "factor") if kind == "linear" else rope.get("factor"))
    length = "original_max_position_embeddings"
    original = config.get(length) or rope.get(length) or config.get("max_position_embeddings")
    factors = (_number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    return RopeScaling(kind, next(factors), next(factors), next(factors), original)


def _size(config: Config, name: str) -> int:
    if type(value := config.get(name)) is not int or value < 1:
        raise BadInputError(f"The config's {name} must be a positive whole number, not {value!r}.")
    return value


def _number(config: Config, name: str) -> float:
    value = config.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise BadInputError(f"The config's {name} must be a number, zero or more, not {value!r}.")
    return float(value)


def _flag(config: Config, name: str) -> bool:
    if not isinstance(value := config.get(name), bool):
        raise BadInputError(f"The config's {name} must be true or false, not {value!r}.")
    return value
