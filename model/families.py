"""From a Hugging Face config to an `Architecture` and back, by the declaration of its family."""

from dataclasses import replace

from ..errors import BadInputError, some
from . import config_fields
from .architecture import Architecture, Config
from .config_parts import language_parts
from .declarations import FAMILIES
from .family import Family

QUANTISATION = ("quantization_config", "compression_config", "quantization_bit")
DEQUANTISE = "Dequantise an FP8 source with --dtype, or start from an unquantised release."


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise BadInputError(
            f"The config's model_type is {model_type!r}, and only these families can move between formats: "
            f"{', '.join(FAMILIES)}. Other Hugging Face models can be cut, cast and re-split with --to hf."
        )
    return FAMILIES[model_type]


def family_named(name: str) -> Family:
    """The family that a user names with --model-type."""
    aliases = {"gemma3": "gemma3_text", "chatglm2": "chatglm", "baichuan2": "baichuan", "minitron": "nemotron"}
    spelled = name.strip().lower().replace("-", "_")
    if family := FAMILIES.get(aliases.get(spelled, spelled)):
        return family
    raise BadInputError(f"--model-type {name} is no family that ckptflow knows. It knows {', '.join(FAMILIES)}.")


def check_field_types(config: Config) -> None:
    """For the fields that are looked into whatever the family."""
    for name, kind in (("architectures", list), ("auto_map", dict), ("layer_types", list)):
        value = config.get(name) or kind()
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in value):
            raise BadInputError(f"The config's {name} must be a {kind.__name__} of names, not {value!r:.80}.")
    for part in language_parts(config):
        if part.fields.get("model_type") is not None:
            config_fields.text(part.fields, "model_type")


def follows_family(config: Config) -> bool:
    """Whether the tensors must be those of a known family: not quantised, and with no code or head of their own."""
    if str(config.get("model_type")) not in FAMILIES or any(config.get(name) for name in QUANTISATION):
        return False
    return not _foreign_fields(config) and not family_of(config).impostor(config)


def portable_architecture(config: Config) -> Architecture:
    """The architecture, provided that it says all that the config does about the model's output."""
    check_field_types(config)
    family, stated = family_of(config), config | config_fields.rope_fields(config)
    if reason := family.impostor(config):
        raise BadInputError(f"The config has {reason}. Of this model_type, only {family.title} can change its format.")
    unsupported = _foreign_fields(config)
    unsupported += [name for name, values in family.fixed.items() if stated.get(name) not in (None, *values)]
    if not unsupported:
        architecture = read_architecture(config)
        if _follows_layer_types(architecture, config):
            return architecture
        unsupported = ["layer_types"]
    found = some(f"{name} = {stated[name]!r:.80}" for name in unsupported)
    advice = f" {DEQUANTISE}" if any(name in QUANTISATION for name in unsupported) else ""
    raise BadInputError(
        f"The config has {found}, which changes the model and cannot be carried to another format.{advice}"
    )


def read_architecture(config: Config) -> Architecture:
    family = family_of(config)
    architecture = family.read(config)
    heads, hidden = architecture.num_attention_heads, architecture.hidden_size
    if hidden % heads and "head_dim" not in family.defaults and not architecture.kv_lora_rank:
        raise BadInputError(
            f"transformers cannot build a {family.model_type} model whose {family.key('num_attention_heads')}, "
            f"{heads}, does not divide its {family.key('hidden_size')}, {hidden}."
        )
    return architecture


def write_config(architecture: Architecture) -> Config:
    return FAMILIES[architecture.model_type].write(architecture)


def plainest(architecture: Architecture) -> Architecture | None:
    """The same model in the first family that can express it."""
    fitting = (family for family in FAMILIES.values() if not family.misfits(architecture))
    return next((replace(architecture, model_type=family.model_type) for family in fitting), None)


def _follows_layer_types(architecture: Architecture, config: Config) -> bool:
    kinds = config.get("layer_types")
    layers = range(architecture.num_hidden_layers)
    own = [config_fields.SLIDING if layer in architecture.sliding_layers else config_fields.FULL for layer in layers]
    return not kinds or (kinds == own if architecture.sliding_window else set(kinds) == set(own))


def _foreign_fields(config: Config) -> list[str]:
    """Fields which say that the model is built by another class than the family's."""
    family = family_of(config)
    known = {name.lower() for name in family.classes}
    classes, own_code = config.get("architectures") or [], config.get("auto_map") or {}
    coded = {name: str(value).rpartition(".")[2].lower() for name, value in own_code.items()}
    is_released_code = family.ships_code and coded.get("AutoModelForCausalLM", family.classes[0].lower()) in known
    found = {
        "architectures": any(str(name).lower() not in known for name in classes),
        "auto_map": any(str(name).startswith("AutoModel") for name in coded) and not is_released_code,
    }
    return [name for name, foreign in found.items() if foreign]
