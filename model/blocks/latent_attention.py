"""Attention whose keys and values, and perhaps queries, pass through a narrow latent state."""

from collections.abc import Iterator
from typing import Any

from ..partition import COLUMNS, COPY, ROWS
from .attention import Rotary
from .base import Part, Stream, block, linear


@block
class LatentAttention(Rotary):
    slot = "attention"

    num_attention_heads: int
    head_dim: int  # of queries and keys, with their rotated part
    kv_lora_rank: int
    q_lora_rank: int | None = None
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0
    attention_bias: bool = False
    attention_dropout: float = 0.0

    def parts(self, stream: Stream) -> Iterator[Part]:
        heads, hidden, rank = self.num_attention_heads, stream.hidden_size, self.kv_lora_rank
        yield from stream.norm("norm")
        if self.q_lora_rank:
            yield from linear("query_down", (self.q_lora_rank, hidden), COPY, self.attention_bias)
            yield from stream.norm("query_norm", self.q_lora_rank)
            yield Part("query_up", (heads * self.head_dim, self.q_lora_rank), ROWS)
        else:
            yield Part("query", (heads * self.head_dim, hidden), ROWS)
        yield from linear("key_value_down", (rank + self.qk_rope_head_dim, hidden), COPY, self.attention_bias)
        yield from stream.norm("key_value_norm", rank)
        yield Part("key_value_up", (heads * (self.head_dim - self.qk_rope_head_dim + self.v_head_dim), rank), ROWS)
        yield from linear("output", (hidden, heads * self.v_head_dim), COLUMNS, self.attention_bias)

    def facts(self) -> dict[str, Any]:
        implied = {"num_key_value_heads": self.num_attention_heads, "qkv_bias": self.attention_bias, "qk_norm": True}
        return vars(self) | implied

    def tp_obstacle(self, tp: int) -> str | None:
        heads = self.num_attention_heads
        return f"does not divide the {heads} attention heads" if heads % tp else None
