"""Vision-language families: a text family's model under another prefix, beside a tower."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import BadInputError
from ...model import Component, Config, Facts, Model, Rule
from ...model.blocks.base import Stream
from ...model.blocks.loose import Opaque
from ...model.facts import WRAPPER
from ...model.structure import TEXT, VISION
from .family import Family
from .frameworks import TARGET, Fields, Symbol, without

OPAQUE = Component(Stream(hidden_size=0, rms_norm_eps=0), (Opaque(),))
# What transformers adds to every config when a framework saves one.
BOILERPLATE = (
    *("architectures", "chunk_size_feed_forward", "dtype", "id2label", "label2id", "is_encoder_decoder"),
    *("output_hidden_states", "problem_type", "return_dict", "transformers_version", TARGET),
)


def language_model(config: Any, text: Family, **rope: Any) -> Model:
    """transformers ties the head by the outer config."""
    own = config.text_config.model_copy(update={"tie_word_embeddings": config.tie_word_embeddings})
    return text.describe(own, **rope)


def beside(model: Model, **towers: Component) -> Model:
    return replace(model, components={**model.components, **towers})


def nested(text: Family, vision: Sequence[Rule], *prefixes: str, **more: Sequence[Rule]) -> dict[str, Sequence[Rule]]:
    """The text family's names, with each of `prefixes` in place of `model.`."""
    own = [replace(rule, name=_moved(rule.name, prefix)) for prefix in prefixes for rule in text.names[TEXT]]
    return {**text.names, TEXT: own, VISION: vision, **more}


def _moved(name: str, prefix: str) -> str:
    if name.startswith("model."):
        return prefix + name.removeprefix("model.")
    return "language_model." + name if prefix == "language_model.model." else name


def kept(**prefixes: str) -> list[Rule]:
    """Rules for the modules of an opaque tower."""
    return [Rule(Opaque.slot, prefix + "{parameter}", (module,)) for module, prefix in prefixes.items()]


def wrapping(text: Family, facts: Facts) -> Config:
    if WRAPPER not in facts:
        raise BadInputError("The checkpoint's settings do not describe its vision tower. Give --config.")
    inner = without(text.write(facts), "architectures")
    return {**facts[WRAPPER], "text_config": inner, "tie_word_embeddings": facts.tie_word_embeddings}


def as_saved(config: Mapping[str, Any], config_class: str) -> Fields:
    """A config of transformers' as Bridge stores it. The class is under `transformers.models`."""
    dtype = {"dtype": Symbol(f"torch.{stated}")} if (stated := config.get("dtype")) else {}
    return {TARGET: f"transformers.models.{config_class}", **without(config, "model_type", "torch_dtype"), **dtype}


def stated_wrapper(fields: Fields, configs: Iterable[str], names: Iterable[str]) -> dict[str, Any]:
    """The fact `WRAPPER`, from Bridge's copies of these configs and from these fields."""
    found = {name: without(fields[name], *BOILERPLATE) for name in configs if isinstance(fields.get(name), dict)}
    return {WRAPPER: found | {name: fields[name] for name in names if name in fields}} if found else {}
