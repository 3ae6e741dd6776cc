"""Linear attention by the gated delta rule."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from ..partition import COLUMNS, COPY, ROWS
from .base import Block, Part, Stated, Stream, block


@block
class GatedDelta(Block):
    slot = "delta"
    layer_lists = ("linear_layers",)

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    def parts(self, stream: Stream) -> Iterator[Part]:
        heads, keys = self.linear_num_value_heads, self.linear_num_key_heads * self.linear_key_head_dim
        convolved = {"query": keys, "key": keys, "value": heads * self.linear_value_head_dim}
        yield from stream.norm("norm")
        for name, rows in (convolved | {"z": convolved["value"], "beta": heads, "alpha": heads}).items():
            yield Part(name, (rows, stream.hidden_size), ROWS)
        for name, rows in convolved.items():
            yield Part(f"conv_{name}", (rows, 1, self.linear_conv_kernel_dim), ROWS)
        yield from (Part(name, (heads,), ROWS) for name in ("A_log", "dt_bias"))
        yield Part("output_norm", (self.linear_value_head_dim,), COPY)  # the plain gain, whatever other norms store
        yield Part("output", (stream.hidden_size, convolved["value"]), COLUMNS)

    def tp_obstacle(self, tp: int) -> str | None:
        heads = self.linear_num_key_heads
        return f"does not divide the {heads} key heads of linear attention" if heads % tp else None

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        return () if facts["linear_layers"] else [field.name for field in fields(cls)]
