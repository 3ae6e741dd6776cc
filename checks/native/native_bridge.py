"""Builds a model with Megatron-Bridge's own classes, loads a torch_dist checkpoint into it, and runs it.

See runner.py for what it is asked and what it answers. It imports nothing from ckptflow, and stands in for nothing.
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import json
import os
from pathlib import Path
from typing import Any

os.environ["TRITON_F32_DEFAULT"] = "ieee"  # the mixers' kernels would round their products

import megatron.bridge
import native_megatron as core
import numpy as np
import torch
from megatron.bridge.training.model_load_save import load_model_config
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

# One process, in float32, without fused kernels. None of these changes a tensor's name or shape.
PLAIN = {
    **dict.fromkeys(core.SIZES, 1),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")),
    **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), torch.float32),
    **dict.fromkeys(("bf16", "fp16", "sequence_parallel", "perform_initialization", "apply_rope_fusion"), False),
    **dict.fromkeys(("bias_activation_fusion", "gradient_accumulation_fusion", "moe_permute_fusion"), False),
    "moe_shared_expert_overlap": False,
    "moe_token_dispatcher_type": "allgather",
}


def build(folder: Path, device: str) -> Any:
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, f"file://{Path.cwd()}/store", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    if device != "cpu":
        model_parallel_cuda_manual_seed(0)
    config, groups = load_model_config(str(folder))[0], ProcessGroupCollection.use_mpu_process_groups()
    for name, value in (PLAIN | {"use_cpu_initialization": device == "cpu"}).items():
        setattr(config, name, value)
    config.finalize()
    if hasattr(config, "provide"):
        config._pg_collection = groups
        model = config.provide(pre_process=True, post_process=True)
    else:
        model = config.get_builder_cls()(config).build_model(groups, pre_process=True, post_process=True)
    for weight in model.parameters():
        weight.zero_()
    return model.to(device).float().eval()


def logits(model: Any, tokens: list[list[int]], device: str) -> torch.Tensor:
    """One sequence at a time, since not every class takes a batch."""
    rows = []
    for ids in torch.tensor(tokens, device=device):
        output = model(
            input_ids=ids[None], position_ids=torch.arange(len(ids), device=device)[None], attention_mask=None
        )
        rows.append((output[0] if isinstance(output, tuple) else output)[0])
    return torch.stack(rows)


@torch.no_grad()
def main() -> None:
    request = json.loads(Path("request.json").read_text())
    Path("run_config.yaml").write_text(request["run_config"])
    answer: dict[str, Any] = {"framework": f"Megatron-Bridge {megatron.bridge.__version__}"}
    if "checkpoint" not in request:  # a kernel that is missing shows only when the model runs
        answer["gpus"] = core.free_on_gpus()
        device = "cuda" if answer["gpus"] else "cpu"
        logits(build(Path.cwd(), device), [[0] * 8], device)
    else:
        folder = core.locate(Path(request["checkpoint"]))[0]
        model = build(folder if (folder / "run_config.yaml").is_file() else Path.cwd(), request["device"])
        answer["missing"], answer["spare"] = core.load_torch_dist(model, folder, "", is_ours=False)
        np.save("logits.npy", logits(model, request["tokens"], request["device"])[..., : request["vocab_size"]].cpu())
    Path("answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
