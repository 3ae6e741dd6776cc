"""Finds the field that a name means, wherever the config and the generation config state it, and changes it."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from ...errors import BadInputError
from ...families.common.family import TIED
from ...families.common.registry import MODEL_TYPES, QUANTISATION, family_of
from ...families.common.settings import NULLABLE, Settings
from ...model import Config
from ...model.config_parts import Path, language_parts, part_at, with_part
from ..precision import DTYPE_FIELDS
from . import rope

TOKEN = re.compile(r"\w*token_(id|index)")
USUAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
# A value of each one's type.
GENERATING: Config = {
    "do_sample": False,
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **dict.fromkeys(("top_k", "num_beams", "no_repeat_ngram_size", "num_return_sequences"), 1),
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens"), 1),
}
FRACTIONAL = re.compile(r"eps|drop|factor|scal|multiplier|cap|limit|coef|theta")  # a config may state 0.0 as 0
FIXED = {
    **dict.fromkeys(DTYPE_FIELDS, "Use --dtype."),
    **dict.fromkeys(QUANTISATION, "Use --quantize, or dequantise with --dtype."),
    **dict.fromkeys(("model_type", "architectures", "auto_map"), "Give another model's whole config with --config."),
}
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Kind(Enum):
    GENERATION = auto()  # token ids too: no tensor depends on them
    DECLARED = auto()  # the family's declaration reads it
    OTHER = auto()


@dataclass(frozen=True)
class Configs:
    """transformers is asked about the `original` config, since one that is half changed may be unsound."""

    model: Config
    generation: Config
    original: Config


@dataclass(frozen=True)
class Change:
    """`key` is the field's own name, and `places` are the parts of the config that got the value."""

    name: str
    key: str
    kind: Kind
    places: tuple[Path, ...]
    is_idle: bool  # it had this value already


def changed(configs: Configs, name: str, value: Any) -> tuple[Configs, Change]:
    config, steps = configs.model, tuple(name.removeprefix("generation_config.").split("."))
    places, within = _places(config, steps)
    key = within[0]
    if fixed := next(filter(FIXED.__contains__, steps), None):
        raise BadInputError(f"{fixed} says what the tensors are. {FIXED[fixed]}")
    is_language = places[-1] == ()
    settings = _settings(config) if is_language else Settings
    if key in rope.NAMES:
        return _with_rope(configs, name, places, within, value, settings)
    if within[1:]:
        raise BadInputError(f"The config has no part {key}.{_suggestion(key, part_at(config, places[-1]))}")

    declared = _declared(settings, key)
    keys, usual = (settings.keys(declared), [settings.model_fields[declared].default]) if declared else ([key], [])
    is_token = bool(TOKEN.fullmatch(key))
    is_stated = any(own in part_at(config, place) for place in places for own in keys)
    generates = is_language and (key in GENERATING or key in USUAL_TOKENS or key in configs.generation)
    homes = [places[0]] if declared or key in USUAL_TOKENS else []
    homes += [places[-1]] if key in (TIED, *USUAL_TOKENS) else []
    if not (declared or generates or (is_stated and (is_token or not places[1:]))):
        keys, homes, usual = _by_transformers(configs, places, key, settings, is_stated=is_stated)

    spots = [(place, own) for place in places for own in keys if own in part_at(config, place)]
    spots += [(place, keys[0]) for place in homes if place not in {place for place, _ in spots}]
    before = [part_at(config, place).get(own, next(iter(usual), None)) for place, own in spots]
    before += [configs.generation.get(key)] if generates and (configs.generation or not spots) else []
    like = next((each for each in (GENERATING.get(key), *before, *usual) if each is not None), None)
    may_be_null = generates or None in (*before, *usual) or (declared or key) in NULLABLE
    value = _token_ids(key, value) if is_token else _typed_like(like, key, value, may_be_null=may_be_null)
    for place, own in spots:
        config = with_part(config, place, part_at(config, place) | {own: value})
    generation = configs.generation
    if generates and (generation or not is_token):  # such a file, once there, is the only one asked for token ids
        generation = (generation or _stated_tokens(config)) | {key: value}
    kind = Kind.GENERATION if generates or is_token else Kind.DECLARED if declared else Kind.OTHER
    is_idle = all(each == value for each in before)
    return replace(configs, model=config, generation=generation), Change(
        name, declared or keys[0], kind, tuple(dict(spots)), is_idle
    )


def _places(config: Config, steps: Path) -> tuple[list[Path], Path]:
    """A field of the language model may be stated at several levels. They are listed from the innermost on."""
    path: Path = ()
    while steps[1:] and steps[0] not in rope.NAMES and isinstance(part_at(config, path).get(steps[0]), dict):
        path, steps = (*path, steps[0]), steps[1:]
    parts = list(language_parts(config))
    is_language = any(part.path == path and not part.side for part in parts)
    return [part.path for part in parts] if is_language else [path], steps


def _settings(config: Config) -> type[Settings]:
    if str(config.get("model_type")) not in MODEL_TYPES:
        return Settings
    return (family_of(config).text or family_of(config)).settings


def _declared(settings: type[Settings], key: str) -> str | None:
    return next((own for own in settings.model_fields if key in (own, *settings.keys(own))), None)


def _with_rope(
    configs: Configs, name: str, places: list[Path], within: Path, value: Any, settings: type[Settings]
) -> tuple[Configs, Change]:
    config, key = configs.model, within[0]
    needed = rope.OTHER_NAMES.get(key, key) if key not in (rope.NEW, rope.SCALING) else rope.THETA
    is_declared = needed in settings.model_fields
    if not (is_declared or any(key in part_at(config, place) for place in places)):
        implied = defaults_at(configs.original, places[0])[0]
        stated = {*implied, *rope.full_rope(implied), *part_at(config, places[0])}
        if needed not in stated:
            raise BadInputError(f"This model has no {needed}.")
    spots = [place for place in places if place == places[0] or part_at(config, place).keys() & rope.NAMES]
    for place in spots:
        config = with_part(config, place, rope.with_rope(part_at(config, place), within, value))
    kind = Kind.DECLARED if is_declared else Kind.OTHER
    return replace(configs, model=config), Change(name, key, kind, tuple(spots), config == configs.model)


def _by_transformers(
    configs: Configs, places: list[Path], key: str, settings: type[Settings], *, is_stated: bool
) -> tuple[list[str], list[Path], list[Any]]:
    """A field's names, the parts that have it by default, and those defaults."""
    found = {place: defaults_at(configs.original, place) for place in places}
    keys = [*dict.fromkeys([*(aliases[key] for _, aliases in found.values() if key in aliases), key])]
    homes = [place for place, (fields, _) in found.items() if keys[0] in fields]
    if not (homes or is_stated):
        known = {name for place in places for own in (*found[place], part_at(configs.model, place)) for name in own}
        known |= {*settings.model_fields, *GENERATING, *USUAL_TOKENS, *configs.generation}
        raise BadInputError(f"This model's config has no field {key}.{_suggestion(key, known)}")
    return keys, homes, [found[place][0][keys[0]] for place in homes]


def defaults_at(config: Config, place: Path) -> tuple[Config, dict[str, str]]:
    from ..in_transformers import empty_model  # it imports torch and transformers

    return empty_model.fields_at(config, place)


def _suggestion(key: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key.lower(), sorted(known), n=1))


def _stated_tokens(config: Config) -> Config:
    parts = [part.fields for part in language_parts(config) if part.side != "encoder"]
    names = (*USUAL_TOKENS, "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", *GENERATING)
    return {name: part[name] for part in parts for name in names if part.get(name) is not None}


def _token_ids(key: str, value: Any) -> Any:
    may_be_several = key.endswith("eos_token_id")
    ids = value if may_be_several and value and isinstance(value, list) else [value]
    if value is not None and not all(type(each) is int and each >= 0 for each in ids):
        raise BadInputError(f"{key} must be a token's number{', or a list such as [1,2]' * may_be_several}.")
    return value


def _typed_like(like: Any, key: str, value: Any, *, may_be_null: bool) -> Any:
    """Where nothing shows the type, the family or transformers judges it."""
    kind = float if type(like) is int and FRACTIONAL.search(key) and type(value) is float else type(like)
    if kind is dict and key.endswith("config"):
        raise BadInputError(f"Set its fields one by one, as {key}.FIELD.")
    if (value is None and may_be_null) or kind not in (*KIND_NAMES, dict):
        return value
    if {kind, type(value)} == {int, float} and kind(value) == value:
        value = kind(value)
    if type(value) is not kind:
        raise BadInputError(f"{key} must be {KIND_NAMES.get(kind, 'an object')}.")
    if kind in (int, float) and value < 0 <= like and key != "length_penalty":
        raise BadInputError(f"{key} cannot be negative.")
    return value
