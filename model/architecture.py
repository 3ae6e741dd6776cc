"""The neutral description of a decoder: its sizes, its arithmetic, and the roles that its tensors play."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, NamedTuple

from ..tensors.expressions import Shape

Config = dict[str, Any]
Facts = dict[str, Any]  # some of an Architecture's fields, by name

TANH_GELU = "gelu_pytorch_tanh"
ROPE_FIELDS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_interleaved")
EXPERT_FIELDS = (
    "moe_layers",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "scoring_func",
    "norm_topk_prob",
    "router_bias",
    "n_group",
    "topk_group",
    "routed_scaling_factor",
)


class Role(NamedTuple):
    """What a tensor is for, whatever a format calls it."""

    module: str  # such as "query"
    parameter: str  # "weight" or "bias"
    layer: int | None = None
    expert: int | None = None


class _Module(NamedTuple):
    name: str
    shape: Shape
    has_bias: bool = False
    expert: int | None = None


@dataclass(frozen=True)
class RopeScaling:
    """`kind` and the other fields are as in transformers. Those that the kind does not use are None."""

    kind: str
    factor: float | None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __str__(self) -> str:
        stated = [f"{name} {value}" for name, value in vars(self).items() if name != "kind" and value is not None]
        return f"{self.kind} ({', '.join(stated)})"


@dataclass(frozen=True)
class Architecture:
    """Fields are named as in a Hugging Face config, so that messages can use the name that users know.

    The defaults are those of a plain Llama.
    """

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int  # of the layers without experts
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int  # of queries and keys
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float  # of either kind of norm

    tie_word_embeddings: bool = False
    scaled_embedding: bool = False  # by the root of hidden_size, at run time
    normalized_head: bool = False  # each row is scaled to unit length at run time
    final_logit_softcapping: float | None = None

    normalization: str = "RMSNorm"  # or LayerNorm, which has a bias
    zero_centered_norm: bool = False  # what is stored is the gain minus 1
    post_norms: bool = False  # on the outputs of attention and of the MLP too

    position_embedding_type: str = "rope"  # or learned_absolute
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: float = 1.0
    rope_interleaved: bool = False
    rope_local_base_freq: float | None = None  # if set, sliding layers use it, without scaling

    qkv_bias: bool = False
    attention_bias: bool = False  # of the output projection
    attention_dropout: float = 0.0
    qk_norm: bool = False
    query_pre_attn_scalar: float | None = None  # scores are divided by its root; None stands for head_dim
    attn_logit_softcapping: float | None = None
    sliding_window: int | None = None  # counts the token itself
    sliding_layers: tuple[int, ...] = ()

    kv_lora_rank: int | None = None  # set for latent attention
    q_lora_rank: int | None = None
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0

    hidden_act: str = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False

    num_experts: int = 0
    moe_layers: tuple[int, ...] = ()
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_intermediate_size: int = 0
    scoring_func: str = "softmax"  # or sigmoid
    norm_topk_prob: bool = True
    router_bias: bool = False  # counts in the choice of experts, and not in their weights
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> "Architecture":
        """Fields without effect go back to their defaults, so that models that compute the same compare equal."""
        stated = cls(**facts)
        idle = {
            ROPE_FIELDS: stated.position_embedding_type != "rope",
            EXPERT_FIELDS: not stated.num_experts,
            ("n_group", "topk_group"): stated.topk_group == stated.n_group,
            ("sliding_window", "sliding_layers"): not (stated.sliding_window and stated.sliding_layers),
            ("query_pre_attn_scalar",): stated.query_pre_attn_scalar == stated.head_dim,
        }
        unused = {name for names, is_idle in idle.items() if is_idle for name in names}
        return cls(**{name: value for name, value in facts.items() if name not in unused})

    @property
    def has_dense_layers(self) -> bool:
        return len(self.moe_layers) < self.num_hidden_layers

    def shapes(self) -> dict[Role, Shape]:
        """Every tensor that the model has, in the order of the forward pass. Matrices are [out, in]."""
        shapes: dict[Role, Shape] = {}
        for layer, module in self._modules():
            shapes[Role(module.name, "weight", layer, module.expert)] = module.shape
            if module.has_bias:
                shapes[Role(module.name, "bias", layer, module.expert)] = module.shape[:1]
        return shapes

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if not self.has_dense_layers:
            del pairs["intermediate_size"]
        if self.num_experts == 1 and self.scoring_func == "softmax":
            del pairs["norm_topk_prob"]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _modules(self) -> Iterator[tuple[int | None, _Module]]:
        table = (self.vocab_size, self.hidden_size)
        yield None, _Module("embedding", table)
        if self.position_embedding_type == "learned_absolute":
            yield None, _Module("position_embedding", (self.max_position_embeddings, self.hidden_size))
        for layer in range(self.num_hidden_layers):
            yield from ((layer, module) for module in self._layer(layer in self.moe_layers))
        yield None, self._norm("final_norm")
        if not self.tie_word_embeddings:
            yield None, _Module("head", table)

    def _layer(self, has_experts: bool) -> Iterator[_Module]:
        yield self._norm("attention_norm")
        yield from self._latent_attention(self.kv_lora_rank) if self.kv_lora_rank else self._attention()
        if self.post_norms:
            yield self._norm("attention_output_norm")
        yield self._norm("moe_norm" if has_experts else "mlp_norm")
        yield from self._experts() if has_experts else self._mlp("", self.intermediate_size)
        if self.post_norms:
            yield self._norm("mlp_output_norm")

    def _attention(self) -> Iterator[_Module]:
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        for name, rows in (("query", queries), ("key", keys), ("value", keys)):
            yield _Module(name, (rows, self.hidden_size), self.qkv_bias)
        if self.qk_norm:
            yield from (self._norm(name, self.head_dim) for name in ("query_norm", "key_norm"))
        yield _Module("attention_output", (self.hidden_size, queries), self.attention_bias)

    def _latent_attention(self, rank: int) -> Iterator[_Module]:
        heads, hidden = self.num_attention_heads, self.hidden_size
        if self.q_lora_rank:
            yield _Module("query_down", (self.q_lora_rank, hidden), self.qkv_bias)
            yield self._norm("query_down_norm", self.q_lora_rank)
            yield _Module("query_up", (heads * self.head_dim, self.q_lora_rank))
        else:
            yield _Module("query", (heads * self.head_dim, hidden))
        yield _Module("key_value_down", (rank + self.qk_rope_head_dim, hidden), self.qkv_bias)
        yield self._norm("key_value_down_norm", rank)
        yield _Module("key_value_up", (heads * (self.head_dim - self.qk_rope_head_dim + self.v_head_dim), rank))
        yield _Module("attention_output", (hidden, heads * self.v_head_dim), self.attention_bias)

    def _experts(self) -> Iterator[_Module]:
        yield _Module("router", (self.num_experts, self.hidden_size))
        if self.router_bias:
            yield _Module("router_bias", (self.num_experts,))
        for expert in range(self.num_experts):
            yield from self._mlp("expert_", self.moe_intermediate_size, expert)
        if self.shared_intermediate_size:
            yield from self._mlp("shared_", self.shared_intermediate_size)

    def _mlp(self, prefix: str, width: int, expert: int | None = None) -> Iterator[_Module]:
        for name in ("gate", "up") if self.gated_mlp else ("up",):
            yield _Module(prefix + name, (width, self.hidden_size), self.mlp_bias, expert)
        yield _Module(f"{prefix}down", (self.hidden_size, width), self.mlp_bias, expert)

    def _norm(self, name: str, size: int | None = None) -> _Module:
        return _Module(name, (size or self.hidden_size,), self.normalization == "LayerNorm")


SIZES = tuple(field.name for field in fields(Architecture) if field.default is MISSING and field.name != "model_type")
