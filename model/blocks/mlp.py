"""The dense feed-forward block."""

from collections.abc import Iterable, Iterator

from ..partition import COLUMNS, ROWS
from .base import Block, Part, Stated, Stream, block, linear

TANH_GELU = "gelu_pytorch_tanh"


@block
class FeedForward(Block):
    hidden_act: str = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    pre_norms: bool = True
    post_norms: bool = False
    swiglu_limit: float | None = None  # gate and up are clamped to it
    swiglu_offset: float = 0.0  # is added to up

    def matrices(self, hidden: int, width: int, prefix: str = "", experts: int = 0) -> Iterator[Part]:
        for name in ("gate", "up") if self.gated_mlp else ("up",):
            yield from linear(prefix + name, (width, hidden), ROWS, self.mlp_bias, experts)
        yield from linear(f"{prefix}down", (hidden, width), COLUMNS, self.mlp_bias, experts)


@block
class MLP(FeedForward):
    slot = "mlp"

    intermediate_size: int

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield from stream.norm("norm") if self.pre_norms else ()
        yield from self.matrices(stream.hidden_size, self.intermediate_size)
        if self.post_norms:
            yield from stream.norm("output_norm")

    def tp_obstacle(self, tp: int) -> str | None:
        width = self.intermediate_size
        return f"does not divide the MLP's intermediate_size, {width}" if width % tp else None

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        is_unused = len(facts["moe_layers"]) == facts["num_hidden_layers"] or cls.slot not in (
            facts["layer_blocks"] or [cls.slot]
        )
        return ["intermediate_size"] if is_unused else ()
