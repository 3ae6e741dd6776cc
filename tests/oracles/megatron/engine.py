"""Plain-torch stand-ins for Transformer Engine's modules, so that Core's own spec for it gives the names."""

import multiprocessing

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models import backends
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import is_layer_window_attention


def normalize(x, weight, bias, config):
    gain = weight + float(config.layernorm_zero_centered_gamma)
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, config.layernorm_epsilon)
    return F.layer_norm(x, gain.shape, gain, bias, config.layernorm_epsilon)


def norm_parameters(config, size):
    weight, bias = (torch.nn.Parameter(torch.empty(size, dtype=config.params_dtype)) for _ in range(2))
    return weight, bias if config.normalization == "LayerNorm" else None


class Norm(torch.nn.Module):
    """Core's CPU norm has no zero-centred gain."""

    def __init__(self, config, hidden_size, eps=None):
        super().__init__()
        self.config = config
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, x):
        return normalize(x, self.weight, self.bias, self.config)


class NormThenLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(config, input_size)

    def forward(self, x):
        return super().forward(normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.config))


class LinearThenNorm(RowParallelLinear):
    """What NeMo and Bridge build Gemma 2 and 3 from."""

    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.post_layernorm = Norm(config, output_size)

    def forward(self, x):
        output, bias = super().forward(x)
        return self.post_layernorm(output), bias


class WholeLinear(torch.nn.Module):
    """Every tensor-parallel rank holds all of it."""

    def __init__(self, input_size, output_size, *, config, **_options):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(output_size, input_size, dtype=config.params_dtype))

    def forward(self, x):
        return F.linear(x, self.weight), None

    def get_extra_state(self):
        return None

    def set_extra_state(self, _state):
        pass


class Attention(torch.nn.Module):
    """Core's CPU attention has neither a soft cap nor values of another size than the keys."""

    def __init__(self, config, layer_number, softmax_scale=None, **_options):
        super().__init__()
        self.scale, self.cap = softmax_scale or config.softmax_scale, getattr(config, "attn_logit_softcapping", None)
        slides = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.reach = config.window_size[0] if slides else None

    def forward(self, query, key, value, _mask, **_options):
        """Each is [position, batch, head, channel]."""
        key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
        scores = torch.einsum("qbhc,kbhc->bhqk", query, key) * (self.scale or query.shape[-1] ** -0.5)
        scores = torch.tanh(scores / self.cap) * self.cap if self.cap else scores
        distance = torch.arange(len(query))[:, None] - torch.arange(len(key))
        hidden = (distance < 0) | (distance > (len(key) if self.reach is None else self.reach))
        return torch.einsum("bhqk,kbhc->qbhc", scores.masked_fill(hidden, -torch.inf).softmax(-1), value).flatten(2)


class Engine(backends.LocalSpecProvider):
    def linear(self):
        return WholeLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormThenLinear


class AnyAttention:
    def __new__(cls, config, **options):
        is_special = config.multi_latent_attention or getattr(config, "attn_logit_softcapping", None)
        return (Attention if is_special else DotProductAttention)(config=config, **options)


def results_queue():
    """For Core's saver, whose own queue spawns a process that imports everything again."""
    queue = multiprocessing.get_context("fork").SimpleQueue()
    queue.get_nowait = queue.get
    return queue


filesystem_async._get_write_results_queue = results_queue
filesystem_async._process_memory = lambda: 0  # for a log line; without psutil, the saver would hang
backends.LocalSpecProvider.layer_norm = lambda *_, **__: Norm
backends.LocalSpecProvider.core_attention = lambda _: AnyAttention
gpt_layer_specs.TESpecProvider = Engine
gpt_layer_specs.TENorm = gpt_layer_specs.LNImpl = Norm
multi_latent_attention.TELinear = WholeLinear
