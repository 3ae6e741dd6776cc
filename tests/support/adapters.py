"""Adapters that peft saves, and what peft makes of them."""

import warnings
from typing import NamedTuple

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from ckptflow.tests.support.models import IDS

WEIGHTS = "adapter_model.safetensors"
LOADING = {"attn_implementation": "eager", "experts_implementation": "eager"}


class Trained(NamedTuple):
    """`merged` is peft's own merge, as transformers saves it. `logits` are from before that merge."""

    adapter: object
    merged: object
    logits: torch.Tensor


@torch.no_grad()
def train(base, dtype=torch.float32, auto=transformers.AutoModelForCausalLM, vocabulary=None, saving=None, **fields):
    """Every trainable value moves. The rank and alpha differ, since equal ones would hide a wrong scale."""
    adapter, merged = (base.with_name(f"{base.name}-{name}") for name in ("adapter", "merged"))
    model = auto.from_pretrained(base, dtype=dtype, **LOADING)
    torch.manual_seed(1)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | fields)
        model = peft.get_peft_model(model, config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.1)
        model.save_pretrained(adapter, **saving or {})
        logits = outputs(model)
        model.merge_and_unload().save_pretrained(merged)
    return Trained(adapter, merged, logits)


@torch.no_grad()
def outputs(model):
    ids = torch.tensor([IDS])
    return model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0][0]


def edit_adapter(folder, change):
    tensors = change(load_file(folder / WEIGHTS))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / WEIGHTS)


def assert_same_merge(actual, expected):
    """In float32 the sums may come in another order. In 16 bits a few values may then round the other way."""
    assert sorted(actual) == sorted(expected)
    for name, theirs in expected.items():
        ours = actual[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        step = torch.finfo(ours.dtype).eps
        assert torch.allclose(ours.float(), theirs.float(), rtol=step, atol=5e-7), name
        assert ours.dtype == torch.float32 or (ours != theirs).float().mean() < 0.005, name
