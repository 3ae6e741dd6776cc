"""Vision-language families: a language model under another prefix, beside one or more towers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BeforeValidator

from ...errors import BadInputError
from ...model import Checkpoint, Component, Config, Facts, Model, Rule
from ...model.blocks.base import Stream
from ...model.blocks.loose import Opaque
from ...model.facts import WRAPPER
from ...model.rope import NEW, rope_fields, write_rope_scaling
from ...model.typed import SETTINGS, Count, typed
from ...model.wrappers import renamed
from .family import OMITTED, TEXT_CONFIG, TIED, Family
from .frameworks import TARGET, Dialect, Fields, Megatron, OwnSettings, Symbol, Writing, without

OPAQUE = Component(Stream(hidden_size=0, rms_norm_eps=0), (Opaque(),))
FLOATS = ("float32", "float16", "bfloat16")
IN_MEMORY = {"model.": "model.language_model."}  # where transformers 5 has a language model's tensors
AS_LLAVA = {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
FROM_MEMORY = {"model.language_model.": AS_LLAVA["model."], "lm_head.": AS_LLAVA["lm_head."], "model.": ""}
Sections = Annotated[tuple[Count, ...], BeforeValidator(lambda value: tuple(value) if type(value) is list else value)]
# What transformers adds to every config when a framework saves one.
BOILERPLATE = (
    *("architectures", "chunk_size_feed_forward", "dtype", "id2label", "label2id", "is_encoder_decoder"),
    *("output_attentions", "output_hidden_states", "problem_type", "return_dict", "transformers_version"),
    *("torch_dtype", "auto_map"),
)
MAY_DIFFER = ("model_type", "attention_dropout", "initializer_range", "vision_use_head", "rope_type", NEW)


@dataclass(frozen=True)
class Around:
    """Where Bridge's settings keep the config around `text_config`.

    `configs` are kept whole, each as its class in `transformers.models`. `fields` gives Bridge's name for each field.
    """

    configs: Mapping[str, str]
    fields: Mapping[str, str] = field(default_factory=dict)
    prefix: str = "language_model."  # of the language model's keys

    def write(self, config: Config) -> Fields:
        config = {name.replace("_token_id", "_token_index"): value for name, value in config.items()} | config
        saved = {name: as_saved(config.get(name) or {}, kind) for name, kind in self.configs.items()}
        return saved | {theirs: config[name] for name, theirs in self.fields.items() if config.get(name) is not None}

    def read(self, fields: Fields) -> Config:
        found = {name: bare(fields[name]) for name in self.configs if isinstance(fields.get(name), dict)}
        rest = {name: fields[theirs] for name, theirs in self.fields.items() if theirs in fields}
        return found | rest if found or not self.configs else {}


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def bare(config: Mapping[str, Any]) -> Config:
    """Without what changes no output. That includes `_target_`, which Bridge would take for something to call."""
    own = {name: value for name, value in config.items() if name not in BOILERPLATE and not str(name).startswith("_")}
    return {name: _bare(value) for name, value in own.items()}


def _bare(value: Any) -> Any:
    if isinstance(value, str) and "${" in value:
        raise BadInputError(f"The config has the text {value!r:.60}, which Bridge would evaluate.")
    if isinstance(value, list | tuple):
        return [*map(_bare, value)]
    return bare(value) if isinstance(value, dict) else value


def outer_part(fields: Fields, name: str) -> Config:
    """Of a whole config that the settings hold. They state the language model themselves."""
    return without(bare(typed(fields, name, dict, {}, SETTINGS)), TEXT_CONFIG, TIED, "model_type")


def as_saved(config: Mapping[str, Any], config_class: str) -> Fields:
    """`config_class` is a folder of `transformers.models`, a dot, and the name of a class."""
    folder, _, name = config_class.partition(".")
    dtype = {"dtype": Symbol(f"torch.{stated}")} if (stated := config.get("dtype")) in FLOATS else {}
    return {
        TARGET: f"transformers.models.{folder}.configuration_{folder}.{name}",
        **without(bare(config), "model_type"),
        **dtype,
    }


def language_model(config: Any, text: Family, **given: Any) -> Model:
    """transformers ties the head by the outer config."""
    return text.describe(config.text_config.model_copy(update={TIED: config.tie_word_embeddings}), **given)


def beside(model: Model, **towers: Component) -> Model:
    return replace(model, components={**model.components, **towers})


def moved(name: str, prefixes: Mapping[str, str]) -> str:
    """By the first of `prefixes` that it has."""
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def nested(text: Family, prefixes: Mapping[str, str], **towers: Sequence[Rule]) -> dict[str, Sequence[Rule]]:
    """The text family's names under other prefixes, and those of the towers."""
    own = {
        part: [replace(rule, name=moved(rule.name, prefixes)) for rule in rules] for part, rules in text.names.items()
    }
    return {**own, **towers}


def also_under(prefixes: Mapping[str, str]) -> Callable[[Checkpoint, Model], Checkpoint]:
    """For `Family.settle`: other prefixes under which transformers reads the tensors, and the usual one for each."""
    return lambda checkpoint, _model: replace(
        checkpoint, tensors=renamed(checkpoint.tensors, lambda name: moved(name, prefixes), "The checkpoint")
    )


def kept(prefix: str = "", /, **modules: str) -> list[Rule]:
    """Rules for the modules of an opaque tower."""
    return [Rule(Opaque.slot, f"{prefix}{name}.{{parameter}}", (module,)) for module, name in modules.items()]


def with_sections(facts: Facts, **more: Any) -> Config:
    """The `rope_scaling` of a language model whose rope turns with an image's time, height and width."""
    scaling = write_rope_scaling(facts.rope_scaling) if facts.rope_scaling else {"rope_type": "default"}
    return {
        "rope_scaling": scaling | {"mrope_section": [*(facts.mrope_section or ())], **more},
        "mrope_section": OMITTED,
    }


def require_same_towers(stated: Mapping[str, Any], config: Config, config_name: str) -> None:
    """Token ids are not compared, since Bridge's importers leave some at those of a released model."""
    for tower, saved in stated.get(WRAPPER, {}).items():
        if not isinstance(saved, dict) or not isinstance(own := config.get(tower), dict):
            continue
        given, saved = (bare(each | rope_fields(each)) for each in (own, saved))
        for name in sorted(given.keys() & saved.keys() - {*MAY_DIFFER}):
            if given[name] != saved[name] and None not in (given[name], saved[name]) and "token_id" not in name:
                raise BadInputError(
                    f"{tower}.{name} is {given[name]!r:.60} in {config_name}, but {saved[name]!r:.60} by the "
                    "checkpoint's own settings. Give the config that belongs to these weights with --config."
                )


def vision_language(own: Family, around: Around) -> Family:
    """Completes a family that has a `text`. Its `megatron` need only say what differs, and writes and reads second."""
    text, plain = own.text, vars(Megatron())
    assert text

    def write(writing: Writing) -> Fields:
        fields = text.megatron.write(writing) | around.write(writing.config)
        return own.megatron.write(writing._replace(fields=fields | {"scatter_embedding_sequence_parallel": False}))

    def read(fields: Fields, dialect: Dialect) -> OwnSettings:
        first, second = text.megatron.read(fields, dialect), own.megatron.read(fields, dialect)
        outer = around.read(fields) | second.facts.get(WRAPPER, {})
        facts = {**first.facts, **second.facts} | ({WRAPPER: outer} if outer else {})
        return first._replace(fields=first.fields | second.fields, facts=facts)

    def write_rest(facts: Facts) -> Config:
        outer: Config = facts.get(WRAPPER, {})
        if "vision_config" not in outer:
            raise BadInputError("The checkpoint's settings do not describe its vision tower. Give --config.")
        inner = outer.get(TEXT_CONFIG, {}) | without(text.write(facts), "architectures")
        return outer | {TEXT_CONFIG: inner, TIED: facts.tie_word_embeddings}

    megatron = replace(text.megatron, prefix=around.prefix, beyond_flags="its tower", nemo2=None, plain_classes="")
    stated = {name: value for name, value in vars(own.megatron).items() if value != plain[name]}
    megatron = replace(replace(megatron, **stated), release="", write=write, read=read)
    return replace(own, constants={}, write_rest=write_rest, megatron=megatron)
