"""Attention with grouped queries."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, Self

from ...errors import BadInputError
from ..partition import COLUMNS, COPY, ROWS, Partition
from ..rope import RopeScaling
from .base import Block, Part, Stated, Stream, block, linear

ROPE = ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_interleaved", "mrope_section")


@block
class Rotary(Block):
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: float = 1.0
    rope_interleaved: bool = False
    mrope_section: tuple[int, ...] | None = None  # how many pairs turn with an image's time, height and width

    @classmethod
    def idle(cls, facts: Stated) -> Iterable[str]:
        return ROPE if facts["position_embedding_type"] != "rope" else ()


@block
class Attention(Rotary):
    slot = "attention"
    layer_lists = ("sliding_layers", "unrotated_layers")

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    v_head_dim: int = 0  # where it is not head_dim
    qkv_bias: bool = False
    attention_bias: bool = False  # of the output projection
    attention_dropout: float = 0.0
    qk_norm: bool = False
    qk_norm_span: str = "head"  # or all heads at once: `cut` over the ranks, or `copied` to each
    output_gate: bool = False
    gate_bias: bool = False  # one for each head
    sinks: bool = False  # a learned score for each head, which takes its share of the softmax
    pre_norms: bool = True
    post_norms: bool = False
    query_pre_attn_scalar: float | None = None  # scores are divided by its root; None stands for head_dim
    attn_logit_softcapping: float | None = None
    sliding_window: int | None = None  # counts the token itself
    is_rotated: bool = True  # where the model has rope, some layers may go without
    key_value_source: str = "own"  # `keys`: the values are the keys; `earlier`: both are another layer's
    variant: str = ""  # for a second kind of attention in one model, the prefix of its facts

    @classmethod
    def of(cls, config: Any, **given: Any) -> Self:
        heads = given.get("num_attention_heads") or config.num_attention_heads
        implied = {"num_key_value_heads": heads, "head_dim": config.hidden_size // heads}
        implied = {name: getattr(config, name, None) or value for name, value in implied.items()}
        implied["qkv_bias"] = getattr(config, "qkv_bias", getattr(config, "attention_bias", False))
        attention = super().of(config, **implied | given)
        if heads % attention.num_key_value_heads:
            raise BadInputError(f"The config's num_key_value_heads does not divide its {heads} heads.")
        return attention

    def parts(self, stream: Stream) -> Iterator[Part]:
        hidden, is_borrowed = stream.hidden_size, self.key_value_source == "earlier"
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        value_size = self.v_head_dim or self.head_dim
        yield from stream.norm("norm") if self.pre_norms else ()
        for name in ("query", "gate") if self.output_gate else ("query",):
            yield from linear(name, (queries, hidden), ROWS, self.qkv_bias)
        for part in linear("key", (keys, hidden), ROWS, self.qkv_bias):
            yield part._replace(unused=is_borrowed)
        for part in linear("value", (self.num_key_value_heads * value_size, hidden), ROWS, self.qkv_bias):
            yield part._replace(unused=self.key_value_source != "own", like=None if is_borrowed else "key")
        if self.qk_norm and self.qk_norm_span != "head":
            is_cut = self.qk_norm_span == "cut"
            yield from stream.norm("query_norm", queries, ROWS if is_cut else COPY)
            yield from stream.norm("key_norm", keys, Partition(0, most=self.num_key_value_heads) if is_cut else COPY)
        elif self.qk_norm:
            yield from stream.norm("query_norm", self.head_dim)
            for part in stream.norm("key_norm", self.head_dim):
                yield part._replace(unused=is_borrowed, like="query_norm")
        if self.gate_bias:
            yield Part("gate_bias", (self.num_attention_heads,), ROWS)
        if self.sinks:
            yield Part("sinks", (self.num_attention_heads,), ROWS)
        yield from linear("output", (hidden, self.num_attention_heads * value_size), COLUMNS, self.attention_bias)
        if self.post_norms:
            yield from stream.norm("output_norm")

    def facts(self) -> dict[str, Any]:
        of_the_layer = ("variant", "sliding_window", "is_rotated", "key_value_source")
        shared = {self.variant + name: value for name, value in vars(self).items() if name not in of_the_layer}
        return shared | ({"sliding_window": self.sliding_window} if self.sliding_window else {})

    def marks(self) -> Iterable[str]:
        return compress(self.layer_lists, (self.sliding_window, not self.is_rotated))

    def tp_obstacle(self, tp: int) -> str | None:
        heads, groups = self.num_attention_heads, self.num_key_value_heads
        if heads % tp:
            return f"does not divide the {heads} attention heads"
        if groups % tp and tp % groups:
            return f"neither divides the {groups} key/value heads nor is a multiple of them"
        if groups % tp and self.v_head_dim:
            return f"does not divide the {groups} key/value heads"
        if groups * self.head_dim % tp and self.qk_norm_span == "cut":
            return f"does not divide the {groups * self.head_dim} values of the keys' norm"
        rows = (heads * (1 + self.output_gate) + 2 * groups) * self.head_dim
        return f"does not divide the {rows} rows of the fused QKV matrix" if rows % tp else None

    @classmethod
    def idle(cls, facts: Stated) -> Iterator[str]:
        if not (facts["sliding_window"] and facts["sliding_layers"]):
            yield from ("sliding_window", "sliding_layers")
        if facts["query_pre_attn_scalar"] == facts["head_dim"]:
            yield "query_pre_attn_scalar"
