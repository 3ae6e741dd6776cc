"""What a layer gave in one pass, as it is stored: a line with the hash of the rest, a line of JSON, and the values."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import xxhash
from pydantic import BaseModel


class State(BaseModel):
    """Its values are stored row by row, little-endian."""

    dtype: str
    shape: list[int]
    strides: list[int]


class Header(BaseModel):
    """The layer read `bytes_read` of weights, and was the first to use those in `used`.

    It gave `states` in the `form` named. Without a form it has to run again, since it did more than give them.
    """

    format_version: Literal[1] = 1
    fingerprint: str
    form: Literal["tensor", "tuple", "list"] | None = None
    states: list[State | None] = []
    used: list[str] = []
    bytes_read: int = 0


class LayerReceipt(NamedTuple):
    header: Header
    values: bytes = b""

    @classmethod
    def of(cls, header: Header, output: Any) -> "LayerReceipt":
        """Without a form, unless the output is a plain tensor or a plain sequence of such."""
        parts = [*output] if type(output) in (tuple, list) else [output]
        if output is None or not all(part is None or type(part) is torch.Tensor for part in parts):
            return cls(header)
        states = [None if part is None else _state(part) for part in parts]
        values = (
            part.cpu().flatten().clone(memory_format=torch.contiguous_format) for part in parts if part is not None
        )
        header = header.model_copy(update={"form": type(output).__name__.lower(), "states": states})
        return cls(header, b"".join(own.view(torch.uint8).numpy().tobytes() for own in values if own.numel()))

    @classmethod
    def load(cls, content: bytes) -> "LayerReceipt | None":
        """None if it is damaged, or of a later version."""
        stated, _, rest = content.partition(b"\n")
        header, _, values = rest.partition(b"\n")
        try:
            return cls(Header.model_validate_json(header), values) if stated == _hash(rest) else None
        except ValueError:
            return None

    def dump(self) -> bytes:
        rest = self.header.model_dump_json().encode() + b"\n" + self.values
        return _hash(rest) + b"\n" + rest

    def output(self, device: str) -> Any:
        parts, position = list[torch.Tensor | None](), 0
        for state in self.header.states:
            if not state:
                parts.append(None)
                continue
            dtype = getattr(torch, state.dtype)
            parts.append(part := torch.empty_strided(state.shape, state.strides, dtype=dtype, device=device))
            if size := math.prod(state.shape) * dtype.itemsize:
                octets = np.frombuffer(self.values, np.uint8, size, position).copy()
                part.copy_(torch.from_numpy(octets).view(dtype).reshape(state.shape))
            position += size
        return parts[0] if self.header.form == "tensor" else tuple(parts) if self.header.form == "tuple" else parts


def _state(tensor: torch.Tensor) -> State:
    """The strides choose the kernels of the next layer, and so its rounding."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return State(dtype=str(tensor.dtype).removeprefix("torch."), shape=[*tensor.shape], strides=[*strides])


def _hash(content: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(content).encode()
