"""Fuses the matrices of a MindSpore file as `qkv_concat` does, in each order that MindFormers has had."""

import torch
from safetensors.torch import load_file, save_file

from ckptflow.tests.support.models import read_json

NAMES = {
    "embed_tokens.weight": "tok_embeddings.embedding_weight",
    "model.norm": "model.norm_out",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.down_proj": "feed_forward.w2",
}


def fuse(model, folder, ranks=None):
    """Interleaved, or stacked for each of `ranks`. Returns the options that describe the result."""
    config, weights = read_json(model / "config.json"), load_file(model / "model.safetensors")

    def joined(pattern, parts, blocks):
        matrices = [weights.pop(pattern.format(part)) for part in parts]
        return torch.cat([matrix.unflatten(0, (blocks, -1)) for matrix in matrices], 1).flatten(0, 1)

    for layer in (f"model.layers.{number}." for number in range(config["num_hidden_layers"])):
        weights[f"{layer}attention.w_qkv.weight"] = joined(
            layer + "self_attn.{}_proj.weight", "qkv", ranks or config["num_key_value_heads"]
        )
        weights[f"{layer}feed_forward.w_gate_hidden.weight"] = joined(
            layer + "mlp.{}_proj.weight", ("gate", "up"), ranks or config["intermediate_size"]
        )
    for old, new in NAMES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    return {"config": model / "config.json", "to": "hf"}


def with_old_rotary_order(model, folder):
    config, weights = read_json(model / "config.json"), load_file(model / "model.safetensors")
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight"))]:
        weights[name] = weights[name].unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    return folder
