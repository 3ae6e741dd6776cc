"""A router, its experts, and perhaps an expert that every token passes."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from ..partition import COPY
from .base import Part, Stated, Stream, block, linear
from .mlp import FeedForward


@block
class Experts(FeedForward):
    slot = "experts"
    layer_lists = ("moe_layers",)

    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    moe_latent_size: int | None = None  # the routed experts work on a projection of this width
    shared_intermediate_size: int = 0
    shared_expert_gate: bool = False
    scoring_func: str = "softmax"  # or sigmoid
    norm_topk_prob: bool = True
    router_bias: bool = False  # counts in the choice of experts, and not in their weights
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield from stream.norm("norm")
        yield from linear("router", (self.num_experts, stream.hidden_size), COPY, self.mlp_bias)
        if self.router_bias:
            yield Part("router_bias", (self.num_experts,), COPY)
        if latent := self.moe_latent_size:
            yield Part("to_latent", (latent, stream.hidden_size), COPY)
            yield Part("from_latent", (stream.hidden_size, latent), COPY)
        yield from self.matrices(latent or stream.hidden_size, self.moe_intermediate_size, experts=self.num_experts)
        if self.shared_intermediate_size:
            yield from self.matrices(stream.hidden_size, self.shared_intermediate_size, "shared_")
        if self.shared_expert_gate:
            yield Part("shared_weight", (1, stream.hidden_size), COPY)
        if self.post_norms:
            yield from stream.norm("output_norm")

    def tp_obstacle(self, tp: int) -> str | None:
        width = self.shared_intermediate_size
        return f"does not divide the shared expert's intermediate size, {width}" if width % tp else None

    @classmethod
    def idle(cls, facts: Stated) -> Iterable[str]:
        if not facts["num_experts"]:
            return {*cls.layer_lists, *(field.name for field in fields(cls)[len(fields(FeedForward)) :])}
        return ("n_group", "topk_group") if facts["n_group"] == facts["topk_group"] else ()

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        return ["norm_topk_prob"] if facts["num_experts"] == 1 and facts["scoring_func"] == "softmax" else ()
