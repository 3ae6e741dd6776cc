"""What a family says of itself to Megatron-LM, Megatron-Bridge and NeMo 2."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...hazards import Hazard
from ...model import Config, Facts, Model, Rule
from ...model.blocks.base import Block
from ...model.blocks.loose import Loose

Fields = dict[str, Any]  # Core's settings, by its own names
Dialect = Literal["args", "bridge", "nemo2"]
TARGET = "_target_"
# For `OwnSettings.fields`, where each letter of a hybrid's pattern is a whole layer and not one block.
NO_PATTERN = dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model"))


@dataclass(frozen=True)
class Symbol:
    """A function or dtype, by its dotted name. With `keywords`, it is a partial call."""

    path: str
    keywords: Fields | None = None


class Writing(NamedTuple):
    """The settings of plain Core, and all that they were made from."""

    fields: Fields
    facts: Facts
    config: Config
    dialect: Dialect


class OwnSettings(NamedTuple):
    """What a family's own settings say: `fields` in the terms of plain Core, and `facts` that Core has no field for.

    Where they have two readings, a config may state those in `alternatives`. Without a config, `guesses` warn.
    """

    fields: Fields = {}  # noqa: RUF012
    facts: Mapping[str, Any] = {}
    alternatives: Mapping[str, Any] = {}
    guesses: tuple[str, ...] = ()


class BridgeClasses(NamedTuple):
    """Under `megatron.bridge.models`. With a `builder`, `model` is a model config, and else a flat provider."""

    model: str = "gpt_provider.GPTModelProvider"
    builder: str | None = None
    transformer: str = "transformer_config.TransformerConfig"
    outer: tuple[str, ...] = ()  # the model config's own fields, beside those that every one has


GPT_CONFIG = BridgeClasses("gpt.model_config.BridgeGPTModelConfig", "gpt.gpt_builder.GPTModelBuilder")


class Nemo2(NamedTuple):
    """A size in a class's name only sets defaults. `defaults` lists those of NeMo's classes in the module, as YAML."""

    module: str
    model: str
    config: str
    defaults: str = ""
    scaled_config: str | None = None  # the class that has Llama 3's rope scaling, with any constants


@dataclass(frozen=True)
class Megatron:
    """Only what differs from a plain `GPTModel`."""

    bridge: BridgeClasses | Callable[[Facts], BridgeClasses] = BridgeClasses()  # noqa: RUF009
    own_classes: str = ""  # a pattern for the names of Bridge's classes that build this family and no other
    plain_classes: str = ""  # and for those that leave the family to their settings
    specs: tuple[str, ...] = ()  # functions that build its layers
    release: str = ""  # which releases of Bridge compute the model, if not all do
    nemo2: Nemo2 | None = None
    is_hybrid: bool = False  # Core's HybridModel, in which each block is a layer
    prefix: str = ""  # of the language model's keys
    stacks: Mapping[str, str] = field(default_factory=dict)  # the prefix of each further component's layers
    beside_layers: Mapping[str, str] = field(default_factory=dict)  # or of those that go with the language model's
    rules: Callable[[Model], Mapping[str, Sequence[Rule]]] = lambda _model: {}  # by component; they come first
    renamed: Mapping[str, str] = field(default_factory=dict)  # its own names for modules of Core's layers
    stacked_apart: Callable[[Block], str] = lambda _block: ""  # a suffix for blocks that are stacked by kind
    has_key_per_layer: Callable[[Facts], bool] = lambda _facts: False
    has_whole_experts: bool = False  # no expert can be cut over ranks
    has_grouped_experts: bool = False  # whatever moe_grouped_gemm says, as every hybrid has
    in_first_stage: Callable[[Model], int] = lambda _model: 1  # the layers that Bridge needs in that pipeline stage
    fixes_post_eps: Callable[[Facts], bool] = lambda _facts: False  # at 1e-5, in the norms after a block
    beyond_flags: str = ""  # what Megatron-LM has no flag for
    own_rope: bool = False  # its classes compute a rope that Core does not have
    own_predictor: bool = False  # its prediction layer is not built like its last layer
    needs: tuple[str, ...] = ()  # facts that the settings must state, beside the usual ones
    write: Callable[[Writing], Fields] = lambda writing: writing.fields
    read: Callable[[Fields, Dialect], OwnSettings] = lambda _fields, _dialect: OwnSettings()
    hazards: Callable[[Facts, Dialect], Sequence[Hazard]] = lambda _facts, _dialect: ()

    def layer_count(self, model: Model) -> int:
        """As Core counts. In a hybrid, loose parts belong to the block before them."""
        blocks = (block for layer in model.text.layers for block in layer if not isinstance(block, Loose))
        return len([*blocks] if self.is_hybrid else model.text.layers)


def with_spec(spec: str, *lacking: str, **more: Any) -> Callable[[Writing], Fields]:
    """A `write` for layers that a function under `megatron.bridge.models` builds, without some fields."""
    own = {"transformer_layer_spec": Symbol(f"megatron.bridge.models.{spec}"), **more}
    return lambda writing: without(writing.fields, *lacking) | own


def whole(number: float) -> int | float:
    """Megatron-LM's flags for some numbers take only integers."""
    return int(number) if float(number).is_integer() else number


def without(fields: Mapping[str, Any], *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
