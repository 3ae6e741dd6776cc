"""Training runs of a Llama or a Qwen3, written as Megatron-LM and Bridge save them, with torch's own DCP."""

import argparse
import json

import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml

PADDED_ROWS = 128


def word_tokenizer(size=101, end=2):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(size)}, unk_token="<3>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<1>", eos_token=f"<{end}>")


def write_torch_dist(model, folder, **common):
    """A Llama or a Qwen3 as Megatron-Core stores it, with the layers stacked and the vocabulary padded."""
    groups, width = model.config.num_key_value_heads, model.config.hidden_size
    layers = []
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [part.weight.view(groups, -1, width) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
        norms = [part for part in "qk" if hasattr(attention, f"{part}_norm")]
        layers.append(
            {
                "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
                "self_attention.linear_qkv.weight": torch.cat(qkv, 1).flatten(0, 1),
                "self_attention.linear_proj.weight": attention.o_proj.weight,
                "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
                "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
                "mlp.linear_fc2.weight": mlp.down_proj.weight,
            }
            | {f"self_attention.{part}_layernorm.weight": getattr(attention, f"{part}_norm").weight for part in norms}
        )
    padding = torch.randn(PADDED_ROWS - model.config.vocab_size, width)
    state = {f"decoder.layers.{name}": torch.stack([layer[name] for layer in layers]) for name in layers[0]}
    state["embedding.word_embeddings.weight"] = torch.cat([model.model.embed_tokens.weight, padding])
    state["output_layer.weight"] = torch.cat([model.lm_head.weight, padding])
    state["decoder.final_layernorm.weight"] = model.model.norm.weight
    dcp.save({name: value.detach() for name, value in state.items()}, checkpoint_id=folder, no_dist=True)
    torch.save({"checkpoint_version": 3.0, "iteration": 100} | common, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    (folder / "metadata.json").write_text(json.dumps(backends))


def core_settings(model):
    """What Megatron-LM's args and Bridge's run config spell alike."""
    config = model.config
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "vocab_size": config.vocab_size,
        "make_vocab_size_divisible_by": 128,
        "seq_length": config.max_position_embeddings,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "position_embedding_type": "rope",
        "rotary_base": int(config.rope_parameters["rope_theta"]),
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "qk_layernorm": config.model_type == "qwen3",
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def write_megatron(model, folder, **changes):
    """Iteration 100 of a Megatron-LM run."""
    args = core_settings(model) | {
        "max_position_embeddings": model.config.max_position_embeddings,
        "padded_vocab_size": PADDED_ROWS,
        "group_query_attention": True,
        "swiglu": True,
        "untie_embeddings_and_output_weights": True,
        "use_rope_scaling": False,
        "rotary_seq_len_interpolation_factor": None,
        "consumed_train_samples": 800,
    }
    write_torch_dist(model, folder / "iter_0000100", args=argparse.Namespace(**args | changes))
    (folder / "latest_checkpointed_iteration.txt").write_text("100")


def write_bridge(model, folder, words, **changes):
    """Iteration 100 of a Megatron-Bridge run."""
    iteration = folder / "iter_0000100"
    settings = core_settings(model) | {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "activation_func": {"_target_": "torch.nn.functional.silu", "_call_": False},
        "gated_linear_unit": True,
        "share_embeddings_and_output_weights": False,
        "should_pad_vocab": True,
        "rope_scaling": False,
        "seq_len_interpolation_factor": None,
    }
    write_torch_dist(model, iteration)
    words.save_pretrained(iteration / "tokenizer")
    run = {"_target_": "megatron.bridge.training.config.ConfigContainer", "model": settings | changes}
    (iteration / "run_config.yaml").write_text(yaml.safe_dump(run))
    (folder / "latest_checkpointed_iteration.txt").write_text("100")
