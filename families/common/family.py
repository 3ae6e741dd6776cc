"""What a family declares, and how one declaration reads and writes its config."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import BadInputError
from ...model import Checkpoint, Config, Facts, Model, Rule
from ...model.blocks.base import NEUTRAL
from ...model.naming import Repeat
from ...model.rope import NEW, THETA, new_spelling, write_rope_scaling
from ...model.typed import CONFIG, refusing, typed
from .frameworks import Megatron
from .llama_cpp import Gguf
from .settings import Settings

# Fields of other models that change the output, with the values that mean none. A family's config class overrides them.
FOREIGN: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    **dict.fromkeys(("sliding_window", "rope_local_base_freq", "attention_chunk_size", "per_layer_config"), ()),
    **dict.fromkeys(("quantization_config", "compression_config"), ()),
}
OMITTED: Any = object()  # for `write_rest`: a fact that the config states elsewhere
TEXT_CONFIG, TIED = "text_config", "tie_word_embeddings"
SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class Family:
    """How a config becomes a `Model` and back, and what Hugging Face and the frameworks call its parts."""

    model_type: str
    title: str
    classes: tuple[str, ...]  # the first is written
    settings: type[Settings]
    describe: Callable[..., Model]
    names: Mapping[str, Sequence[Rule]]  # by component
    fixed: Mapping[str, tuple[Any, ...]] = field(
        default_factory=SILU.copy
    )  # fields, and the values that are understood
    constants: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})  # written in every config
    write_rest: Callable[[Facts], Config] = lambda _facts: {}  # what is more than a fact under its name
    rope_kinds: tuple[str, ...] = ("linear", "llama3", "yarn", "dynamic")  # the scalings that its config can be given
    repeats: Callable[[Model], Iterable[Repeat]] = lambda _model: ()
    text: "Family | None" = None  # that of its `text_config`
    may_be_flat: bool = False  # without a `text_config`, its fields are the config's own
    settle: Callable[[Checkpoint, Model], Checkpoint] = lambda checkpoint, _model: checkpoint  # other stored forms
    megatron: Megatron = field(default_factory=Megatron)
    gguf: Gguf | None = None
    float32: str | None = None  # a pattern for what transformers keeps in float32; with None, transformers is asked
    float32_in_fp16: str = ""  # and for what it keeps so only beside float16
    # Of the families that fit settings which name none, the lowest is taken. Between equals, the user must choose.
    plainness: int | None = None
    is_usual: Callable[[Facts], bool] = lambda _facts: True  # whether its releases are like this, to count as an equal
    layer_kinds: tuple[str, ...] = ()  # the entries of layer_types that mean its one kind of layer
    aliases: tuple[str, ...] = ()  # for --model-type
    ships_code: bool = False  # its releases come with model code, which computes what this declaration says
    needs_code: bool = False  # and transformers has no class for it
    runs_as: str = ""  # or it has, but knows it only by this other model_type
    loads_as_llama: bool = False  # transformers gives its modules Llama's names as it loads them
    is_strict: bool = False  # its releases have no tensors of their own, so any misfit is a fault
    impostor: Callable[[Config], str | None] = lambda _config: None  # why this is another model of the same model_type

    def key(self, fact: str) -> str | None:
        """The name of a fact in the language model's config, if that can state it."""
        settings = (self.text or self).settings
        return settings.keys(fact)[0] if fact in settings.model_fields else None

    def understood(self) -> dict[str, tuple[Any, ...]]:
        """A field of a tower's config has that config's name and a dot before its own."""
        own = {key for name in self.settings.model_fields for key in self.settings.keys(name)}
        own |= FOREIGN.keys() - {"quantization_config", "compression_config"} if self.text else set()
        return {name: values for name, values in FOREIGN.items() if name not in own} | dict(self.fixed)

    def language_config(self, config: Config) -> Config:
        return typed(config, TEXT_CONFIG, dict, config if self.may_be_flat else {}) if self.text else config

    def read(self, config: Config) -> Model:
        if self.text and (inner := self.language_config(config)):
            config = config | {TEXT_CONFIG: inner} | ({TIED: inner.get(TIED)} if config.get(TIED) is None else {})
        with refusing():
            settings = self.settings.model_validate(config)
        return replace(self.describe(settings), family=self.model_type)

    def write(self, facts: Facts) -> Config:
        """With rope in the spellings of transformers 4 and 5."""
        known = [name for name in self.settings.model_fields if name in NEUTRAL or name in facts]
        config = {self.settings.keys(name)[0]: facts[name] for name in known if name != "rope_scaling"}
        if self.rope_kinds and "rope_scaling" in known:
            scaling = facts.rope_scaling
            config["rope_scaling"] = (
                write_rope_scaling(scaling) if scaling and scaling.kind in self.rope_kinds else None
            )
        config |= {"model_type": self.model_type, "architectures": [self.classes[0]], **self.constants}
        config = {name: value for name, value in (config | self.write_rest(facts)).items() if value is not OMITTED}
        if THETA in config:
            config[NEW] = new_spelling(config)
        return dict(sorted(config.items()))

    def misfits(self, facts: Facts, among: Collection[str] | None = None) -> list[str]:
        """The facts that no config of this family can express."""
        if bool(facts.layer_blocks) != ("layers_block_type" in (self.text or self).settings.model_fields):
            return ["layer_blocks"]
        kinds = [name for name in ("num_experts", "kv_lora_rank") if self.key(name) and not self.text]
        if not facts.layer_blocks and (
            absent := [n for n in kinds if not facts[n] and self.settings.model_fields[n].default]
        ):
            return absent
        try:
            return list(facts.differences(self.read(self.write(facts)).facts, among))
        except BadInputError as error:  # its config cannot even hold the value
            named = [name for name in {**NEUTRAL, **facts} if f"{CONFIG}{self.key(name)} " in str(error)]
            named += ["num_nextn_predict_layers"] * ("prediction layers" in str(error))
            if not named:
                raise
            return named
