"""The recurrences of mamba_ssm and flash-linear-attention, one token at a time, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
    """A depthwise convolution over [batch, position, channel], then SiLU."""
    padded = F.pad(x.transpose(1, 2), (weight.shape[-1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).transpose(1, 2), None


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    """q, k and v are [batch, position, head, channel]; g is the logarithm of the decay."""
    state = torch.zeros(len(q), q.shape[2], q.shape[3], v.shape[3])
    outputs = []
    for query, key, value, decay, rate in zip(*(x.float().unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True):
        state = state * decay[..., None, None]
        error = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", rate, key, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", query, state) / q.shape[3] ** 0.5)
    return torch.stack(outputs, 1).to(v.dtype), None


def mamba_scan(
    projected: Tensor,
    weight: Tensor,
    bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    headdim: int,
    ngroups: int,
    **_: Any,
) -> Tensor:
    """Mamba-2 from the output of in_proj (z, x, B, C, dt) to the input of its norm."""
    heads = len(A)
    z, mixed, dt = projected.split([heads * headdim, len(weight), heads], -1)
    mixed = causal_conv1d(mixed, weight, bias)[0].float()
    x = mixed[..., : heads * headdim].unflatten(-1, (heads, headdim))
    B, C = (
        mixed[..., heads * headdim :].unflatten(-1, (2, ngroups, -1)).repeat_interleave(heads // ngroups, 3).unbind(2)
    )
    dt = F.softplus(dt + dt_bias)
    state = torch.zeros(len(x), heads, headdim, B.shape[-1])
    outputs = []
    for step, value, write, read in zip(*(t.unbind(1) for t in (dt, x, B, C)), strict=True):
        state = state * (step * A).exp()[..., None, None] + torch.einsum("bh,bhp,bhn->bhpn", step, value, write)
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, read) + D[:, None] * value)
    return (torch.stack(outputs, 1).flatten(2) * F.silu(z)).to(z.dtype)


class GroupedRMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float, group_size: int, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = nn.Parameter(torch.full((hidden_size,), torch.nan, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.float() @ matrix * scale).to(x.dtype)
