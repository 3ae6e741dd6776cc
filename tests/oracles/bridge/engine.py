"""Transformer Engine's layers in plain torch, with its parameter names and shapes.

Core's own wrappers subclass these, so Core still decides every key and partition of a checkpoint.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Module(nn.Module):
    """A layer that never runs in FP8, and so saves the empty extra state of such a layer."""

    fp8 = fp8_calibration = fp8_parameters = primary_weights_in_fp8 = save_original_input = False
    fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        pass

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        pass


def parameter(*shape: int, dtype: torch.dtype | None, axis: int | None = None) -> nn.Parameter:
    """Not a number until it is loaded, so that a weight which nothing fills cannot go unnoticed."""
    weight = nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))
    if axis is not None:
        vars(weight).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
    return weight


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    gain = weight.float() + zero_centered
    if bias is None:
        return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
    return F.layer_norm(x.float(), gain.shape, gain, bias.float(), eps).to(x.dtype)


class Norm(Module):
    biased: bool

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = parameter(normalized_shape, dtype=params_dtype or dtype)
        if self.biased:
            self.bias = parameter(normalized_shape, dtype=params_dtype or dtype)

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weight, self.bias if self.biased else None, self.eps, self.zero_centered_gamma)


class RMSNorm(Norm):
    biased = False


class LayerNorm(Norm):
    biased = True


class Projection(Module):
    """What the three linear layers share: this rank's sizes, and the all-reduce after a row-parallel product."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.sequence_parallel, self.params_dtype = sequence_parallel and self.tp_size > 1, params_dtype

    def add_weights(self, suffix: str = "") -> None:
        axis = {"column": 0, "row": 1, None: None}[self.parallel_mode]
        setattr(
            self, f"weight{suffix}", parameter(self.out_features, self.in_features, dtype=self.params_dtype, axis=axis)
        )
        bias = parameter(self.out_features, dtype=self.params_dtype, axis=0 if axis == 0 else None)
        setattr(self, f"bias{suffix}", bias if self.use_bias else torch.empty(0))

    def project(self, x: Tensor, suffix: str = "") -> Tensor:
        if self.sequence_parallel:
            raise NotImplementedError("sequence parallelism")
        y = F.linear(x, getattr(self, f"weight{suffix}"))
        if self.parallel_mode == "row" and self.tp_size > 1:
            torch.distributed.all_reduce(y, group=self.tp_group)
        return y + getattr(self, f"bias{suffix}") if self.use_bias and not self.return_bias else y


class Linear(Projection):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.add_weights()

    def forward(self, x: Tensor, **_: Any) -> Tensor | tuple[Tensor, Tensor]:
        return (self.project(x), self.bias) if self.return_bias else self.project(x)


class LayerNormLinear(Projection):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        self.layer_norm_weight = parameter(in_features, dtype=self.params_dtype)
        self.layer_norm_bias = parameter(in_features, dtype=self.params_dtype) if normalization == "LayerNorm" else None
        self.add_weights()

    def forward(self, x: Tensor, **_: Any) -> Tensor | tuple[Tensor, Tensor]:
        y = self.project(normalise(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma))
        return (y, self.bias) if self.return_bias else y


class GroupedLinear(Projection):
    single_grouped_weight = single_grouped_bias = False

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        for index in range(num_gemms):
            self.add_weights(str(index))

    def forward(self, x: Tensor, m_splits: list[int] | Tensor, **_: Any) -> Tensor | tuple[Tensor, list[Tensor]]:
        parts = x.split([int(count) for count in m_splits])
        y = torch.cat([self.project(part, str(index)) for index, part in enumerate(parts)])
        return (y, [getattr(self, f"bias{index}") for index in range(self.num_gemms)]) if self.return_bias else y


class DotProductAttention(Module):
    """Attention over one unpadded sequence, with a window, a soft cap and a sink where they are asked for."""

    cp_group = cp_global_ranks = cp_comm_type = None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        softcap: float = 0.0,
        tp_size: int = 1,
        **_: Any,
    ) -> None:
        super().__init__()
        self.attn_mask_type, self.window_size, self.softcap = attn_mask_type, window_size, softcap
        self.softmax_scale = softmax_scale or 1 / math.sqrt(
            kv_channels if isinstance(kv_channels, int) else kv_channels[0]
        )
        self.softmax_offset = torch.zeros(num_attention_heads // tp_size) if softmax_type == "off-by-one" else None
        if softmax_type == "learnable":
            self.softmax_offset = parameter(num_attention_heads // tp_size, dtype=torch.float32)

    def set_context_parallel_group(self, *_: Any) -> None:
        raise NotImplementedError("context parallelism")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Inputs are [position, batch, head, channel]."""
        kind = options.get("attn_mask_type", self.attn_mask_type)
        if options.get("qkv_format", "sbhd") != "sbhd":
            raise NotImplementedError("packed sequences")
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scores = torch.einsum("sbhd,tbhd->bhst", q.float(), k.float()) * self.softmax_scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if (bias := options.get("core_attention_bias")) is not None:
            scores = scores + bias
        behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
        left, right = self.window_size or (-1, -1)
        right = 0 if "causal" in kind else right
        hidden = (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
        if kind == "arbitrary":
            hidden = hidden | attention_mask
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.softmax_offset is not None:
            scores = torch.cat([scores, self.softmax_offset[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1)[..., : len(k)], v.float()).flatten(2).to(q.dtype)


class FP8GlobalStateManager:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False
