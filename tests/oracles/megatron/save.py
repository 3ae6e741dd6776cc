"""Save checkpoints with Megatron-Core as a training run would: with args, optimizer state and RNG state.

The argument is a JSON list of jobs. In each, Core loads the torch_dist checkpoint `source` into the model of `config`
at the job's own layout, and saves it to `out`. Which layer and expert goes where is thus decided by Core alone.
"""

import argparse
import dataclasses
import json
import random
import sys
from pathlib import Path
from typing import Any

import cpu  # first: it prepares torch for Megatron
import numpy
import torch
from megatron.core import dist_checkpointing as dist
from megatron.core import parallel_state as groups
from megatron.core.dist_checkpointing import optimizer as sharding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe import grouped_gemm_util
from model import build, rope_options, usual_names

ITERATION = 20
grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # its experts are loaded and saved, never run


def engine_keys(layer: torch.nn.Module) -> dict[str, str]:
    """How a layer of local modules finds its norms in a checkpoint that has Transformer Engine's keys."""
    keys = {} if hasattr(layer.mlp, "router") else {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    if not layer.config.multi_latent_attention:
        return keys | {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    return keys | {
        f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")
    }


def load(model: GPTModel, folder: str, is_local: bool) -> None:
    layers = model.decoder.layers if is_local else []
    stock = [layer.submodules_config for layer in layers]
    for layer in layers:
        layer.submodules_config = dataclasses.replace(
            layer.submodules_config, sharded_state_dict_keys_map=engine_keys(layer)
        )
    wanted = model.sharded_state_dict(metadata=metadata({}))
    model.load_state_dict(dist.load(wanted, folder, validate_access_integrity=False), strict=False)
    for layer, submodules in zip(layers, stock, strict=True):
        layer.submodules_config = submodules


def metadata(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"dp_cp_group": groups.get_data_parallel_group(with_context_parallel=True)}


def arguments(model: GPTModel, hf: dict[str, Any]) -> argparse.Namespace:
    """Core's config under the names of Megatron-LM's flags."""
    config, rope = model.config, rope_options(hf)
    plain = (bool, int, float, str, list, tuple, type(None))
    fields = {name: value for name, value in vars(config).items() if isinstance(value, plain)}
    for name in ("gated_linear_unit", "original_max_position_embeddings", "beta_fast", "beta_slow", "softmax_scale"):
        fields.pop(name, None)
    fields |= {
        "num_experts": fields.pop("num_moe_experts"),
        "decoder_first_pipeline_num_layers": fields.pop("num_layers_in_first_pipeline_stage"),
        "decoder_last_pipeline_num_layers": fields.pop("num_layers_in_last_pipeline_stage"),
        "swiglu": config.gated_linear_unit,
        "squared_relu": hf["model_type"] == "nemotron",
        "bias_gelu_fusion": True,
        "group_query_attention": config.num_query_groups != config.num_attention_heads,
        "untie_embeddings_and_output_weights": not model.share_embeddings_and_output_weights,
        "max_position_embeddings": model.max_sequence_length,
        "use_rope_scaling": rope.pop("rope_scaling", False),
        "rotary_seq_len_interpolation_factor": rope.pop("seq_len_interpolation_factor", None),
        "vocab_size": hf["vocab_size"],
        "make_vocab_size_divisible_by": 32,
        "padded_vocab_size": model.vocab_size,
        "params_dtype": config.params_dtype,
        "perform_initialization": True,
        "consumed_train_samples": 640,
    }
    return argparse.Namespace(**fields | rope)


def adam_state(models: list[GPTModel]) -> tuple[list[torch.nn.Parameter], dict[str, Any]]:
    parameters = [parameter for model in models for parameter in model.parameters()]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    adam = torch.optim.Adam(parameters, lr=0.0)  # the weights stay as they are
    adam.step()
    return parameters, adam.state_dict()


def save(job: dict[str, Any]) -> None:
    hf, settings = usual_names(json.loads(Path(job["config"]).read_text())), dict(job.get("settings", {}))
    settings |= {"params_dtype": torch.bfloat16, "bf16": True} if job.get("bf16") else {}
    tp, pp, ep = job["grid"][:3]
    chunks = settings.get("virtual_pipeline_model_parallel_size")
    rows = -(-hf["vocab_size"] // (32 * tp)) * 32 * tp
    is_local = job.get("local", False)
    models = [build(hf, rows, is_local, chunk, **settings) for chunk in (range(chunks) if chunks else [None])]
    for model in models:
        load(model, job["source"], is_local)
    keys = [f"model{chunk}" for chunk in range(chunks)] if chunks else ["model"]
    parameters, optimizer = adam_state(models)
    rng = [{"random_rng_state": random.getstate(), "np_rng_state": numpy.random.get_state()}]
    rng[0]["torch_rng_state"] = torch.get_rng_state()
    state = {"args": arguments(models[0], hf), "checkpoint_version": 3.0, "iteration": ITERATION}
    state |= {"optimizer": optimizer, "opt_param_scheduler": {"num_steps": 640}}

    folder = Path(job["out"], f"iter_{ITERATION:07d}")
    folder.mkdir(parents=True, exist_ok=True)
    tp_rank, pp_rank = groups.get_tensor_model_parallel_rank(), groups.get_pipeline_model_parallel_rank()
    if job["format"] == "torch":
        name = f"mp_rank_{tp_rank:02d}" + (f"_{pp_rank:03d}" if pp > 1 else "")
        name += f"_{groups.get_expert_model_parallel_rank():03d}" if ep > 1 else ""
        (folder / name).mkdir()
        state |= {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, models, strict=True)}
        torch.save(state | {"rng_state": rng}, folder / name / "model_optim_rng.pt")
    else:
        content = job.get("content", {})
        sharded = {
            key: model.sharded_state_dict(metadata=metadata(content)) for key, model in zip(keys, models, strict=True)
        }
        for moments in optimizer["state"].values():
            del moments["step"]
        sharding.optim_state_to_sharding_state(
            optimizer, sharding.get_param_id_to_sharded_param_map(sharded, parameters)
        )
        replica = groups.get_data_parallel_rank(with_context_parallel=True)
        state["rng_state"] = dist.mapping.ShardedObject("rng_state", rng, (pp, tp), (pp_rank, tp_rank), replica)
        dist.save(state | sharded, str(folder), content_metadata=content)
    Path(job["out"], "latest_checkpointed_iteration.txt").write_text(str(ITERATION))


def main() -> None:
    jobs = json.loads(Path(sys.argv[1]).read_text())
    for job in jobs:
        job["grid"] = (*job["grid"], job.get("settings", {}).get("virtual_pipeline_model_parallel_size"))
    for grid in dict.fromkeys(job["grid"] for job in jobs):
        cpu.run_ranks(lambda grid=grid: [save(job) for job in jobs if job["grid"] == grid], *grid)


if __name__ == "__main__":
    main()
