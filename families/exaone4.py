"""EXAONE 4: norms after each block and not before it. Beside sliding layers, the full ones have no rope."""

from dataclasses import replace
from typing import ClassVar

from ..model import Config, Facts, Model
from ..model.blocks.attention import Attention
from ..model.blocks.mlp import MLP
from ..model.rope import SLIDING
from ..model.structure import TEXT
from ..model.typed import Number, Size
from . import gemma2
from .common.decoder import all_but_every, attentions, decoder, in_layers, layer_types, layers_of_kind
from .common.family import Family
from .common.frameworks import GPT_CONFIG, Megatron, with_spec
from .common.settings import GroupedSettings


class ExaoneSettings(GroupedSettings):
    intermediate_size: Size = 16384
    num_key_value_heads: Size | None = 32
    vocab_size: Size = 102400
    max_position_embeddings: Size = 2048
    rms_norm_eps: Number = 1e-5
    sliding_window: Size | None = 4096
    sliding_window_pattern: int | str = 4  # or letters, as in LLLG
    layer_types: list[str] | None = None
    qk_norm: ClassVar = True


class Exaone4Config(ExaoneSettings):
    pre_norms: ClassVar = False
    post_norms: ClassVar = True


def mixers(config: ExaoneSettings) -> list[Attention]:
    if not config.sliding_window:
        return attentions(config)
    count, pattern = config.num_hidden_layers, config.sliding_window_pattern or 1
    if isinstance(pattern, str):
        usual = [layer for layer in range(count) if pattern[layer % len(pattern)] == "L"]
    else:
        usual = all_but_every(pattern, count)
    each = attentions(config, layers_of_kind(config.layer_types, SLIDING, usual))
    return [replace(own, is_rotated=bool(own.sliding_window)) for own in each]


def describe(config: Exaone4Config) -> Model:
    mlp = MLP.of(config)
    return Model({TEXT: decoder(config, [(attention, mlp) for attention in mixers(config)])})


def write_window(facts: Facts) -> Config:
    """Only a config with a window has layers without rope."""
    unused = facts.max_position_embeddings if facts.unrotated_layers else None
    return layer_types(facts) | {"sliding_window": facts.sliding_window or unused}


FAMILY = Family(
    "exaone4",
    "EXAONE 4",
    ("Exaone4ForCausalLM",),
    Exaone4Config,
    describe,
    in_layers(*gemma2.POST_NORMS),
    write_rest=write_window,
    megatron=Megatron(
        GPT_CONFIG,
        specs=("exaone4_layer_spec",),
        fixes_post_eps=lambda _facts: True,
        beyond_flags="its norms after each block",
        write=with_spec("exaone.exaone4.exaone4_provider.exaone4_layer_spec", *gemma2.CAPS),
    ),
)
