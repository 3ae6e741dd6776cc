"""The neutral description of a decoder: its sizes, its arithmetic, and the roles that its tensors play."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..tensors.expressions import Shape

Config = dict[str, Any]


class Role(NamedTuple):
    """What a tensor is for, whatever a format calls it."""

    module: str  # such as "query"
    parameter: str  # "weight" or "bias"
    layer: int | None = None


@dataclass(frozen=True)
class RopeScaling:
    """`kind` is as in transformers. The last three fields belong to the kind `llama3`."""

    kind: str
    factor: float | None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None


@dataclass(frozen=True)
class Architecture:
    """Fields are named as in a Hugging Face config, so that messages can use the name that users know."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    tie_word_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    attention_dropout: float

    def shapes(self) -> dict[Role, Shape]:
        """Every tensor that the model has, in the order of the forward pass. Matrices are [out, in]."""
        hidden, width = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        modules: dict[str, tuple[Shape, bool]] = {
            "attention_norm": ((hidden,), False),
            "query": ((queries, hidden), self.attention_bias),
            "key": ((keys, hidden), self.attention_bias),
            "value": ((keys, hidden), self.attention_bias),
            "attention_output": ((hidden, queries), self.attention_bias),
            "mlp_norm": ((hidden,), False),
            "gate": ((width, hidden), self.mlp_bias),
            "up": ((width, hidden), self.mlp_bias),
            "down": ((hidden, width), self.mlp_bias),
        }
        shapes: dict[Role, Shape] = {Role("embedding", "weight"): (self.vocab_size, hidden)}
        for layer in range(self.num_hidden_layers):
            for module, (shape, has_bias) in modules.items():
                shapes[Role(module, "weight", layer)] = shape
                if has_bias:
                    shapes[Role(module, "bias", layer)] = shape[:1]
        shapes[Role("final_norm", "weight")] = (hidden,)
        if not self.tie_word_embeddings:
            shapes[Role("head", "weight")] = (self.vocab_size, hidden)
        return shapes

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
