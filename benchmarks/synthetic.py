"""Writes the Hugging Face checkpoints that the benchmarks convert, with none of ckptflow's code."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Config = dict[str, Any]

BLOCK = 128
POOL = 1 << 24  # weights are stretches of this many random values
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
KINDS = {"F32": (np.float32, 1e-4), "BF16": (ml_dtypes.bfloat16, 0.02), "F8_E4M3": (ml_dtypes.float8_e4m3fn, 70.0)}
KINDS["U8"] = (np.uint8, 0.0)
WIDE = {  # Llama-3-8B, but with a vocabulary that does not outweigh a few layers
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
NARROW = WIDE | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 1024}
THIN = WIDE | {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024}
GPT_OSS = {  # gpt-oss-20b, with a quarter of its experts
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 8,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
}
HYBRID = {  # Qwen3.5-35B-A3B, with a quarter of its experts
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "quantization_config": FP8,
}
KIMI_K2 = DEEPSEEK_V3 | {"num_nextn_predict_layers": 0, "first_k_dense_replace": 1, "n_routed_experts": 384}
KIMI_K2 |= {"num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(KINDS[self.dtype][0]).itemsize


def entries(config: Config) -> Iterator[Entry]:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], hidden)
    yield Entry("model.embed_tokens.weight", "BF16", table)
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        prefix = f"model.layers.{layer}."
        if config["model_type"] == "gpt_oss":
            yield from _gpt_oss_layer(config, prefix)
            continue
        if "linear_key_head_dim" in config:
            yield from (Entry(prefix + name, "BF16", shape) for name, shape in _hybrid_layer(config, layer).items())
            continue
        plain, linear = _deepseek_layer(config, layer) if "kv_lora_rank" in config else ({}, _llama_layer(config))
        plain |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        if layer == layers:
            plain |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
            plain |= {"embed_tokens": table, "shared_head.head": table, "eh_proj": (hidden, 2 * hidden)}
        if "mlp.gate" in plain:
            yield Entry(f"{prefix}mlp.gate.e_score_correction_bias", "F32", plain["mlp.gate"][:1])
        yield from (Entry(f"{prefix}{name}.weight", "BF16", shape) for name, shape in plain.items())
        for name, shape in linear.items():
            yield Entry(f"{prefix}{name}.weight", "F8_E4M3" if "quantization_config" in config else "BF16", shape)
            if "quantization_config" in config:
                yield Entry(f"{prefix}{name}.weight_scale_inv", "F32", tuple(-(-size // BLOCK) for size in shape))
    yield Entry("model.norm.weight", "BF16", (hidden,))
    yield Entry("lm_head.weight", "BF16", table)


def _mlp(prefix: str, hidden: int, width: int) -> Config:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{prefix}.{name}_proj": shape for name, shape in shapes.items()}


def _llama_layer(config: Config) -> Config:
    hidden = config["hidden_size"]
    grouped = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    rows = {"q": hidden, "k": grouped, "v": grouped, "o": hidden}
    attention = {f"self_attn.{name}_proj": (count, hidden) for name, count in rows.items()}
    return attention | _mlp("mlp", hidden, config["intermediate_size"])


def _gpt_oss_layer(config: Config, prefix: str) -> Iterator[Entry]:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    linear = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()} | {"mlp.router": (experts, hidden)}
    for name, shape in linear.items():
        yield from (Entry(f"{prefix}{name}.weight", "BF16", shape), Entry(f"{prefix}{name}.bias", "BF16", shape[:1]))
    yield from (Entry(f"{prefix}{name}_layernorm.weight", "BF16", (hidden,)) for name in ("input", "post_attention"))
    yield Entry(f"{prefix}self_attn.sinks", "BF16", (config["num_attention_heads"],))
    for name, (rows, columns) in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
        yield Entry(f"{prefix}mlp.experts.{name}_proj_bias", "BF16", (experts, rows))
        yield Entry(f"{prefix}mlp.experts.{name}_proj_blocks", "U8", (experts, rows, columns // 32, 16))
        yield Entry(f"{prefix}mlp.experts.{name}_proj_scales", "U8", (experts, rows, columns // 32))


def _hybrid_layer(config: Config, layer: int) -> Config:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    weights = _mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])
    weights |= {"mlp.gate": (experts, hidden), "mlp.shared_expert_gate": (1, hidden)}
    weights |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    bare: Config = {
        "mlp.experts.gate_up_proj": (experts, 2 * width, hidden),
        "mlp.experts.down_proj": (experts, hidden, width),
    }
    if (layer + 1) % config["full_attention_interval"]:
        keys, values = (
            config[f"linear_num_{kind}_heads"] * config[f"linear_{kind}_head_dim"] for kind in ("key", "value")
        )
        heads = config["linear_num_value_heads"]
        rows = {"qkv": 2 * keys + values, "z": values, "a": heads, "b": heads}
        mixer: Config = {f"in_proj_{name}": (count, hidden) for name, count in rows.items()}
        mixer |= {"conv1d": (rows["qkv"], 1, config["linear_conv_kernel_dim"]), "norm": (values // heads,)}
        weights |= {f"linear_attn.{name}": shape for name, shape in (mixer | {"out_proj": (hidden, values)}).items()}
        bare |= {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    else:
        queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
        shapes = {"q": (2 * queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        weights |= {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
        weights |= {f"self_attn.{name}_norm": (config["head_dim"],) for name in "qk"}
    return {f"{name}.weight": shape for name, shape in weights.items()} | bare


def _deepseek_layer(config: Config, layer: int) -> tuple[Config, Config]:
    """The shapes of the weights that are never quantised, and those of the linear layers."""
    hidden, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    query, latent, value = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    unrotated, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    plain: Config = {"self_attn.q_a_layernorm": (query,), "self_attn.kv_a_layernorm": (latent,)}
    linear = {
        "self_attn.q_a_proj": (query, hidden),
        "self_attn.q_b_proj": (heads * (unrotated + rotated), query),
        "self_attn.kv_a_proj_with_mqa": (latent + rotated, hidden),
        "self_attn.kv_b_proj": (heads * (unrotated + value), latent),
        "self_attn.o_proj": (hidden, heads * value),
    }
    if layer < config["first_k_dense_replace"]:
        return plain, linear | _mlp("mlp", hidden, config["intermediate_size"])
    for name in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        linear |= _mlp(f"mlp.{name}", hidden, config["moe_intermediate_size"])
    return plain | {"mlp.gate": (experts, hidden)}, linear


def write_checkpoint(folder: Path, config: Config, shards: int = 1, *, sparse: bool = False) -> None:
    """A `sparse` checkpoint is all zeros, and takes no room on disk."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    listed = list(entries(config))
    total, position = sum(entry.size for entry in listed), 0
    files: dict[str, list[Entry]] = {}
    for entry in listed:
        name = f"model-{position * shards // total + 1:05}-of-{shards:05}" if shards > 1 else "model"
        files.setdefault(f"{name}.safetensors", []).append(entry)
        position += entry.size
    for name, own in files.items():
        _write_file(folder / name, sorted(own, key=lambda entry: ([*KINDS].index(entry.dtype), entry.name)), sparse)
    if shards > 1:
        weight_map = {entry.name: name for name, own in files.items() for entry in own}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_adapter(folder: Path, config: Config, rank: int = 16) -> None:
    """For every linear layer but the head."""
    folder.mkdir(parents=True)
    linear = _llama_layer(config)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [*linear]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    factors = [
        Entry(f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight", "BF16", shape)
        for layer in range(config["num_hidden_layers"])
        for name, (rows, columns) in linear.items()
        for side, shape in {"A": (rank, columns), "B": (rows, rank)}.items()
    ]
    _write_file(folder / "adapter_model.safetensors", factors, sparse=False)


def _write_file(path: Path, own: list[Entry], sparse: bool) -> None:
    header: Config = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in own:
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        end += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        if sparse:
            stream.truncate(stream.tell() + end)
            return
        chance = np.random.default_rng(0)
        noise = chance.standard_normal(POOL, np.float32).clip(-6, 6)
        pools = {name: (noise * spread).astype(kind) for name, (kind, spread) in KINDS.items()}
        pools["F32"] = abs(pools["F32"]) + 1e-4  # scales
        pools["U8"], exponents = chance.integers(256, size=POOL, dtype="u1"), chance.integers(118, 124, POOL, "u1")
        for entry in own:
            left = math.prod(entry.shape)
            while left:
                pool = exponents if entry.name.endswith("_scales") else pools[entry.dtype]
                stretch = pool[chance.integers(POOL // 2) :][:left]
                stream.write(stretch.view(np.uint8).data)
                left -= len(stretch)


def main(folder: str, kind: str, layers: str) -> None:
    if kind == "deepseek":
        write_checkpoint(Path(folder), DEEPSEEK_V3, 163, sparse=True)
        return
    if kind == "kimi":
        write_checkpoint(Path(folder), KIMI_K2 | {"num_hidden_layers": int(layers)}, int(layers), sparse=True)
        return
    if kind == "lora":
        write_adapter(Path(folder), WIDE | {"num_hidden_layers": int(layers)})
        return
    widths = {"wide": WIDE, "fp8": WIDE | {"quantization_config": FP8}, "narrow": NARROW, "thin": THIN}
    widths |= {"mxfp4": GPT_OSS, "hybrid": HYBRID}
    write_checkpoint(Path(folder), widths[kind] | {"num_hidden_layers": int(layers)})


if __name__ == "__main__":
    main(*sys.argv[1:])
