"""Latent attention to only those earlier tokens that an indexer picks."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..partition import COPY
from .base import Part, Stream, block, linear
from .latent_attention import LatentAttention


@block
class SparseAttention(LatentAttention):
    layer_lists = ("index_sharing_layers",)

    index_topk: int
    index_n_heads: int
    index_head_dim: int
    shares_index: bool = False  # it has no indexer, and takes the picks of the last layer that has

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield from super().parts(stream)
        if not self.shares_index:
            yield Part("index_query", (self.index_n_heads * self.index_head_dim, self.q_lora_rank or 0), COPY)
            yield Part("index_key", (self.index_head_dim, stream.hidden_size), COPY)
            yield from linear("index_norm", (self.index_head_dim,), COPY, bias=True)
            yield Part("index_weights", (self.index_n_heads, stream.hidden_size), COPY)

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in super().facts().items() if name != "shares_index"}

    def marks(self) -> Iterable[str]:
        return self.layer_lists if self.shares_index else ()
