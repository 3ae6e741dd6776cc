"""The Mamba-2 state-space mixer."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from ..partition import COLUMNS, ROWS
from .base import Block, Part, Stated, Stream, block, linear


@block
class Mamba2(Block):
    slot = "mamba"

    mamba_num_heads: int
    mamba_head_dim: int
    n_groups: int
    ssm_state_size: int
    conv_kernel: int = 4
    mamba_rms_norm: bool = True
    mamba_norm_before_gate: bool = False

    def parts(self, stream: Stream) -> Iterator[Part]:
        width, state = self.mamba_num_heads * self.mamba_head_dim, self.n_groups * self.ssm_state_size
        convolved = {"x": width, "B": state, "C": state}
        yield from stream.norm("norm")
        for name, rows in {"z": width, **convolved, "dt": self.mamba_num_heads}.items():
            yield Part(name, (rows, stream.hidden_size), ROWS)
        for name, rows in convolved.items():
            yield from linear(f"conv_{name}", (rows, 1, self.conv_kernel), ROWS, bias=True)
        yield from (Part(name, (self.mamba_num_heads,), ROWS) for name in ("A_log", "D", "dt_bias"))
        if self.mamba_rms_norm:
            yield Part("output_norm", (width,), ROWS)
        yield Part("output", (stream.hidden_size, width), COLUMNS)

    def tp_obstacle(self, tp: int) -> str | None:
        if self.n_groups % tp or self.mamba_num_heads % tp:
            return f"does not divide Mamba's {self.mamba_num_heads} heads and {self.n_groups} groups"
        return None

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        return () if cls.slot in (facts["layer_blocks"] or [cls.slot]) else [field.name for field in fields(cls)]
