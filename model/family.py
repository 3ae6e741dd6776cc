"""What a family declares, and how one declaration reads and writes its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BadInputError
from . import config_fields as read
from .architecture import Architecture, Config, Facts

# For these, null in a config means "none" or "follows from the other sizes", and not "the default".
NULLABLE = (
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "q_lora_rank",
)
READERS: dict[type, Callable[[Config, str], Any]] = {
    bool: read.flag,
    int: read.size,
    float: read.number,
    str: read.text,
    type(None): read.size,
}


@dataclass(frozen=True)
class Family:
    """A Hugging Face architecture in neutral terms. All mappings but `fixed` and `constants` are by the fields and
    modules of an `Architecture`.
    """

    model_type: str
    title: str
    classes: tuple[str, ...]  # the first is written
    modules: Mapping[str, str]  # modules of one name are fused by rows, in this order
    defaults: Mapping[str, Any]  # what the config can state, with transformers' value for when it does not
    fixed: Mapping[str, tuple[Any, ...]]  # config fields that change the output, and the values that are understood
    traits: Mapping[str, Any] = field(default_factory=dict)  # true of every model of the family
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the config's own names; the first is written
    constants: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})  # written in every config
    rope_kinds: tuple[str, ...] = ("linear", "llama3", "yarn", "dynamic")  # the scalings that its config can be given
    transposed: tuple[str, ...] = ()  # modules that are stored [in, out]
    spare_head: str | None = None  # a second name under which releases store the head
    ships_code: bool = False  # its releases come with model code, which computes what this declaration says
    needs_code: bool = False  # and transformers has no class for it
    read_rest: Callable[[Config, Facts], Facts] = lambda _config, _facts: {}  # what is more than a renamed field
    write_rest: Callable[[Architecture], Config] = lambda _architecture: {}
    impostor: Callable[[Config], str | None] = lambda _config: None  # why this is another model of the same model_type

    def key(self, name: str) -> str:
        return self.keys.get(name, (name,))[0]

    def read(self, config: Config) -> Architecture:
        stated = config | {name: value for name, value in read.rope_fields(config).items() if value is not None}
        facts = {name: self._read_field(stated, name) for name in self.defaults}
        heads = facts["num_attention_heads"]
        facts["num_key_value_heads"] = facts.get("num_key_value_heads") or heads
        facts["head_dim"] = facts.get("head_dim") or facts["hidden_size"] // heads
        if heads % facts["num_key_value_heads"]:
            raise BadInputError(f"The config's {self.key('num_key_value_heads')} does not divide its {heads} heads.")
        every_layer = tuple(range(facts["num_hidden_layers"]))
        facts |= {"sliding_layers": every_layer, "moe_layers": every_layer}
        facts.setdefault("qkv_bias", facts.get("attention_bias", False))
        facts["rope_scaling"] = read.read_rope_scaling(config)
        facts |= self.traits
        return Architecture.of(facts | self.read_rest(config, facts) | {"model_type": self.model_type})

    def write(self, architecture: Architecture) -> Config:
        """With rope in the spellings of transformers 4 and 5."""
        config = {self.key(name): getattr(architecture, name) for name in self.defaults}
        if self.rope_kinds:
            scaling = architecture.rope_scaling
            is_known = scaling and scaling.kind in self.rope_kinds
            config["rope_scaling"] = read.write_rope_scaling(scaling) if scaling and is_known else None
        if "rope_theta" in config:
            config["rope_parameters"] = read.new_rope_spelling(config, config.get("rope_local_base_freq"))
        config |= {"model_type": self.model_type, "architectures": [self.classes[0]], **self.constants}
        return dict(sorted((config | self.write_rest(architecture)).items()))

    def misfits(self, architecture: Architecture) -> list[str]:
        """The fields of the architecture that no config of this family can express."""
        own = replace(architecture, model_type=self.model_type)
        kinds = {"num_experts": own.num_experts, "kv_lora_rank": own.kv_lora_rank}
        if absent := [name for name, value in kinds.items() if name in self.defaults and not value]:
            return absent
        return list(own.differences(self.read(self.write(own))))

    def _read_field(self, config: Config, name: str) -> Any:
        default = self.defaults[name]
        present = [key for key in self.keys.get(name, (name,)) if key in config]
        given = [key for key in present if config[key] is not None]
        if not given:
            return None if present and name in NULLABLE else default
        if any(config[key] != config[given[0]] for key in given[1:]):
            raise BadInputError(f"The config's {' and '.join(given)} differ, but they are the same setting.")
        return READERS[type(default)](config, given[0])
