"""FP8 checkpoints in each scheme, made with torch, and what they must dequantise to."""

import torch

from ckptflow.tests.support.models import edit_json, edit_weights, weights

BLOCK = (16, 12)  # neither divides the tiny models' sizes, nor their cuts


def blocked(block=BLOCK, **fields):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block), **fields}


def compressed(strategy, kind="float-quantized", **fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": strategy, **fields}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"group_0": group}}


def spread(scale, block, shape):
    return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def is_projection(name, weight):
    return weight.dim() > 1 and ("proj" in name or ".experts." in name)


def quantise(folder, config=None, block=BLOCK, suffix="_scale_inv", store=lambda scale: scale, chosen=is_projection):
    """Quantise a folder in place, and return its weights in float32. None in `block` is the whole axis."""
    generator = torch.Generator().manual_seed(0)
    restored, changes = weights(folder), {}
    for name, weight in restored.items():
        if not chosen(name, weight):
            continue
        sizes = [size or length for size, length in zip(block, weight.shape[-2:], strict=True)]
        grid = [-(-length // size) for size, length in zip(sizes, weight.shape[-2:], strict=True)]
        scale = (1 + 3 * torch.rand(*weight.shape[:-2], *grid, generator=generator)) * weight.abs().max() / 200
        stored = store(scale)
        values = 2.0 ** (stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()
        factors = spread(values.reshape(scale.shape), sizes, weight.shape)
        changes |= {name: (weight / factors).to(torch.float8_e4m3fn), name + suffix: stored}
        restored[name] = changes[name].float() * factors
    edit_weights(folder, changes)
    edit_json(folder / "config.json", quantization_config=config or blocked(block))
    return restored


def rounded(tensors, dtype=torch.bfloat16):
    return {name: tensor if "e_score" in name else tensor.to(dtype) for name, tensor in tensors.items()}


def to_fp8(weight, block):
    """The codes and the scales that --quantize must give."""
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]))
    largest = padded.view(-1, block[0], padded.shape[1] // block[1], block[1]).abs().amax((1, 3))
    scale = torch.where(largest > 0, largest / 448, 1.0)
    return (weight.float() / spread(scale, block, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn), scale
