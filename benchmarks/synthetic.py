"""Writes a bfloat16 Llama of Llama-3-8B's width, with random weights, through transformers' own code."""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def write_checkpoint(folder: Path, layers: int) -> None:
    config = LlamaConfig.from_dict(
        {
            "num_hidden_layers": layers,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
        }
    )
    torch.manual_seed(0)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    weights = {name: torch.empty(meta.shape, dtype=meta.dtype) for name, meta in model.state_dict().items()}
    model.load_state_dict({name: weight.uniform_(-0.04, 0.04) for name, weight in weights.items()}, assign=True)
    model.save_pretrained(folder, max_shard_size="5GB")


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), int(sys.argv[2]))
