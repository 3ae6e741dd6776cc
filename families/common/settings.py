"""The base of each family's config class."""

from typing import Any, ClassVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ...errors import BadInputError
from ...model import Config
from ...model.rope import RopeScaling, read_rope_scaling, rope_fields
from ...model.typed import Count, Number, Size

# For these, null in a config means "none" or "follows from the other sizes", and not "the default".
NULLABLE = (
    *("num_key_value_heads", "head_dim", "sliding_window", "q_lora_rank", "rope_scaling"),
    *("attn_logit_softcapping", "final_logit_softcapping", "attention_value_scale", "mamba_d_ssm"),
)


def key(default: Any, *names: str) -> Any:
    """A field that the config calls otherwise than the blocks do. The first of its names is written."""
    return Field(default, validation_alias=AliasChoices(*names))


class Settings(BaseModel):
    """The fields that the forward pass reads, with transformers' value for when a config leaves one out.

    A block takes those that are named like its own. A `ClassVar` is true of every model of the family.
    """

    model_config = ConfigDict(extra="ignore", frozen=True, strict=True, defer_build=True, arbitrary_types_allowed=True)

    @classmethod
    def keys(cls, name: str) -> list[str]:
        alias = cls.model_fields[name].validation_alias
        return [*map(str, alias.choices)] if isinstance(alias, AliasChoices) else [name]

    @model_validator(mode="before")
    @classmethod
    def _as_transformers_reads_it(cls, config: Config) -> Config:
        if not isinstance(config, dict):
            return config
        stated = config | {name: value for name, value in rope_fields(config).items() if value is not None}
        if config.get("rope_scaling") or config.get("rope_parameters"):
            stated["rope_scaling"] = read_rope_scaling(config)
        else:
            stated.pop("rope_scaling", None)
        for name in cls.model_fields:
            given = [own for own in cls.keys(name) if stated.get(own) is not None]
            if any(stated[own] != stated[given[0]] for own in given[1:]):
                raise BadInputError(f"The config's {' and '.join(given)} differ, but they are the same setting.")
        return {name: value for name, value in stated.items() if value is not None or name in NULLABLE}


class DecoderSettings(Settings):
    """What nearly every config has."""

    num_hidden_layers: Size = 32
    hidden_size: Size = 4096
    num_attention_heads: Size = 32
    vocab_size: Size = 32000
    max_position_embeddings: Size = 4096
    rms_norm_eps: Number = 1e-6
    rope_scaling: RopeScaling | None = None


class RotarySettings(DecoderSettings):
    rope_theta: Number = 10000.0
    tie_word_embeddings: bool = False
    attention_dropout: Number = 0.0


class GroupedSettings(RotarySettings):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None


class BiasedRouting(Settings):
    """DeepSeek-V3's experts: sigmoid scores with a bias, and shared experts, after some dense layers."""

    first_k_dense_replace: Count = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    n_shared_experts: Count = 1
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Number = 2.5
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True

    @property
    def shared_intermediate_size(self) -> int:
        return self.n_shared_experts * self.moe_intermediate_size
