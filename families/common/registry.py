"""Finds the families, and the model that a Hugging Face config describes."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from itertools import groupby
from pkgutil import iter_modules

from ... import families
from ...errors import BadInputError, some
from ...model import Config, Facts, Model
from ...model.config_parts import language_parts
from ...model.rope import FULL, NEW, SLIDING, THETA, new_spelling, rope_fields, with_old_spelling
from ...model.typed import typed
from .family import TEXT_CONFIG, TIED, Family

MODEL_TYPES = tuple(module.name for module in iter_modules(families.__path__) if not module.ispkg)
QUANTISATION = ("quantization_config", "compression_config", "quantization_bit")
DEQUANTISE = "Dequantise it with --dtype, or start from an unquantised release."


@cache
def family(model_type: str) -> Family:
    """Each is imported when it is first needed, so that a job does not wait for all."""
    found: Family = import_module(f"{families.__name__}.{model_type}").FAMILY
    return found


def all_families() -> list[Family]:
    """From the plainest on."""
    return sorted(map(family, MODEL_TYPES), key=lambda each: (each.plainness is None, each.plainness))


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        raise BadInputError(
            f"The config's model_type is {model_type!r}, and only these families can move between formats: "
            f"{', '.join(MODEL_TYPES)}. Other Hugging Face models can be cut, cast and re-split with --to hf."
        )
    return family(model_type)


def family_named(name: str, *stated: object) -> Family:
    """The family that a user names with --model-type. A name that is also an alias is that, unless it is `stated`."""
    if (spelled := name.strip().lower().replace("-", "_")) in MODEL_TYPES:
        text = family(spelled).text
        return text if text and spelled in text.aliases and spelled not in stated else family(spelled)
    if found := [each for each in all_families() if spelled in each.aliases]:
        return found[0]
    raise BadInputError(f"--model-type {name} is no family that ckptflow knows. It knows {', '.join(MODEL_TYPES)}.")


def plainest(facts: Facts) -> Family | None:
    return next(iter(equally_plain(facts)), None)


def equally_plain(facts: Facts, among: Iterable[Family] | None = None) -> list[Family]:
    """The plainest families that can express these facts. There are several where nothing speaks for one of them."""
    ranked = (each for each in among or all_families() if each.plainness is not None)
    for _, equals in groupby(ranked, key=lambda each: each.plainness):
        if fitting := [each for each in equals if not each.misfits(facts)]:
            return [each for each in fitting if each.is_usual(facts)] or fitting
    return []


def check_field_types(config: Config) -> None:
    """For the fields that are looked into whatever the family."""
    for name, kind in (("architectures", list[str]), ("auto_map", dict), ("layer_types", list[str])):
        typed(config, name, kind)
    for part in language_parts(config):
        typed(part.fields, "model_type", str)


def follows_family(config: Config) -> bool:
    """Whether the tensors must be those of a known family: not quantised, and with no code or head of their own."""
    if str(config.get("model_type")) not in MODEL_TYPES or any(config.get(name) for name in QUANTISATION):
        return False
    return not _foreign_fields(config) and not family_of(config).impostor(config)


def model_of(config: Config) -> Model:
    """Each config is parsed once, however many steps ask."""
    return _model_of(json.dumps({name: value for name, value in config.items() if not name.endswith("dtype")}))


@lru_cache(64)
def _model_of(text: str) -> Model:
    own = family_of(config := json.loads(text))
    model = own.read(config)
    heads, hidden = model.facts.num_attention_heads, model.facts.hidden_size
    if heads and hidden % heads and not own.key("head_dim") and not model.facts.get("kv_lora_rank"):
        raise BadInputError(
            f"transformers cannot build a {own.model_type} model whose {own.key('num_attention_heads')}, "
            f"{heads}, does not divide its {own.key('hidden_size')}, {hidden}."
        )
    return model


def portable_model(config: Config) -> Model:
    """The model, provided that it says all that the config does about the model's output."""
    check_field_types(config)
    own = family_of(config)
    if reason := own.impostor(config):
        raise BadInputError(f"The config has {reason}. Of this model_type, only {own.title} can change its format.")
    unsupported = {name: config[name] for name in _foreign_fields(config)} | _unsupported(own, config)
    text = own.language_config(config)
    unsupported |= _unsupported(own.text, text) if own.text else {}
    if not unsupported:
        if _follows_layer_types((model := model_of(config)).facts, text, (own.text or own).layer_kinds):
            return model
        unsupported = {"layer_types": text["layer_types"]}
    found = some(f"{name} = {value!r:.80}" for name, value in unsupported.items())
    advice = f" {DEQUANTISE}" if any(name in QUANTISATION for name in unsupported) else ""
    raise BadInputError(
        f"The config has {found}, which changes the model and cannot be carried to another format.{advice}"
    )


def known_model(config: Config) -> Model | None:
    with suppress(BadInputError):
        return portable_model(config) if follows_family(config) else None
    return None


def for_transformers(config: Config) -> Config:
    """Under the model_type by which transformers has a class for it."""
    if str(config.get("model_type")) not in MODEL_TYPES or not family_of(config).runs_as or _foreign_fields(config):
        return config
    twin = family(family_of(config).runs_as)
    own = {name: value for name, value in config.items() if name != "auto_map"}
    return own | {"model_type": twin.model_type, "architectures": [twin.classes[0]]}


def with_facts(config: Config, **facts: object) -> Config:
    """The config with other values for those of the facts that it can state."""
    own = family_of(config)
    stated = {key: value for name, value in facts.items() if (key := own.key(name))}
    inner = own.language_config(config)
    return config | (stated if inner is config else {TEXT_CONFIG: inner | stated})


def leaves_tie_open(config: Config) -> bool:
    """transformers 5 ties the head by the outer config, and transformers 4 by the language model's. They may differ."""
    if not (text := (own := family_of(config)).text) or (inner := own.language_config(config)) is config:
        return False
    if (outer := config.get(TIED)) is not None:
        return inner.get(TIED) not in (None, outer)
    return bool(inner.get(TIED, text.settings.model_fields[TIED].default) != own.settings.model_fields[TIED].default)


def tied_as(config: Config, is_tied: bool | None) -> Config:
    """With what the tensors or a framework's settings show, where the config leaves that open."""
    if is_tied in (None, config.get(TIED)) or not leaves_tie_open(config):
        return config
    return with_facts(config, tie_word_embeddings=is_tied) | {TIED: is_tied}


def in_both_spellings(config: Config) -> Config:
    """Of rope. transformers 5 reads the old one too, so the new one is added only where the family is known."""
    if not config.get(NEW) and THETA in config and known_model(config):
        local = model_of(config).facts.get("local_rope_theta")
        return config | {NEW: new_spelling(config | {"rope_local_base_freq": local})}
    return with_old_spelling(config)


def _unsupported(own: Family, config: Config) -> Config:
    stated = config | rope_fields(config)
    for tower in {name.partition(".")[0] for name in own.fixed if "." in name}:
        inner = typed(config, tower, dict, {})
        stated |= {f"{tower}.{name}": value for name, value in (inner | rope_fields(inner)).items()}
    return {name: stated[name] for name, values in own.understood().items() if stated.get(name) not in (None, *values)}


def _follows_layer_types(facts: Facts, config: Config, usual: tuple[str, ...]) -> bool:
    if not (kinds := typed(config, "layer_types", list[str])) or facts.layer_blocks or set(kinds) <= set(usual):
        return True
    layers = range(facts.num_hidden_layers)
    own = [SLIDING if layer in facts.sliding_layers else FULL for layer in layers]
    own = ["linear_attention" if layer in facts.get("linear_layers", ()) else kind for layer, kind in enumerate(own)]
    return bool(kinds == own if len(set(own)) > 1 or facts.sliding_window else set(kinds) == set(own))


def _foreign_fields(config: Config) -> list[str]:
    """Fields which say that the model is built by another class than the family's."""
    own = family_of(config)
    known = {name.lower() for name in own.classes}
    classes, own_code = config.get("architectures") or [], config.get("auto_map") or {}
    coded = {name: str(value).rpartition(".")[2].lower() for name, value in own_code.items()}
    is_released_code = own.ships_code and coded.get("AutoModelForCausalLM", own.classes[0].lower()) in known
    found = {
        "architectures": any(str(name).lower() not in known for name in classes),
        "auto_map": any(str(name).startswith("AutoModel") for name in coded) and not is_released_code,
    }
    return [name for name, foreign in found.items() if foreign]
