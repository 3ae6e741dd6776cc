"""Load a checkpoint in Megatron-Core on the CPU, refuse missing or spare weights, save its logits.

CHECKPOINT is a torch_dist folder, a Megatron-LM or Megatron-Bridge root (or one
iteration of it), or a NeMo 2 folder. The architecture comes from --config alone.

`--batch FILE` takes a JSON list of such command lines, and starts the ranks once for each layout among them.
"""

import argparse
import io
import json
import re
import sys
from pathlib import Path
from typing import Any

import cpu  # first: it prepares torch for Megatron
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing as dist
from megatron.core import parallel_state as groups
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.common import TorchCommonLoadStrategy
from megatron.core.models.gpt import GPTModel
from model import build, forward, usual_names
from safetensors.torch import save_file

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
NOT_WEIGHTS = re.compile(r"^(optimizer|chained_\d+|rng_state|rerun_state|common_state)|_extra_state")
GROUPED_EXPERT = re.compile(r"experts\.(linear_fc[12])\.weight(\d+)")


def locate(path: Path) -> tuple[Path, str]:
    """The folder with the weights, and the prefix that its owner puts before every key."""
    if (path / "weights").is_dir():
        return path / "weights", "module."
    if (tracker := path / "latest_checkpointed_iteration.txt").is_file():
        step = tracker.read_text().strip()
        return path / (step if step == "release" else f"iter_{int(step):07d}"), ""
    return path, ""


def check_vocab(rows: int, hf: dict[str, Any]) -> int:
    if rows < hf["vocab_size"]:
        raise ValueError(f"the checkpoint has {rows} rows for a vocabulary of {hf['vocab_size']}")
    return rows


class CommonState(TorchCommonLoadStrategy):
    """Newer versions of Core keep what was common.pt as an item among the weights."""

    def load_common(self, folder: str) -> dict[str, Any]:
        if Path(folder, "common.pt").exists():
            return super().load_common(folder)
        item = {"common_state/shard_0_1": io.BytesIO()}
        if not item.keys() <= stored_keys(Path(folder)):
            raise ValueError("neither common.pt nor a common_state item")
        dcp.load(item, checkpoint_id=folder, no_dist=True)
        return item.popitem()[1][0]


def stored_keys(folder: Path) -> set[str]:
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def engine_items(model: GPTModel, prefix: str) -> set[str]:
    """The further _extra_state items that some Transformer Engine build asks for."""
    config = model.config
    modules = ["self_attention.core_attention"]
    modules += ["self_attention.q_layernorm", "self_attention.k_layernorm"] * config.qk_layernorm
    modules += ["pre_mlp_layernorm"] * bool(config.num_moe_experts)
    count = config.num_layers
    key = "{name}._extra_state/shard_{i}_{count}"
    if isinstance(config.moe_layer_freq, list):
        key, modules = "{i}.{name}._extra_state/shard_0_1", modules[:1]
    items = {
        f"{prefix}decoder.layers." + key.format(name=name, i=i, count=count) for name in modules for i in range(count)
    }
    return items | {f"{prefix}decoder.final_layernorm._extra_state/shard_0_1"}


def load_torch_dist(folder: Path, prefix: str, hf: dict[str, Any], extra_state: str) -> GPTModel:
    stored = dist.load_tensors_metadata(str(folder))
    if prefix + EMBEDDING not in stored:
        raise ValueError(f"missing: {prefix + EMBEDDING}; the checkpoint has {sorted(stored)[:3]} ...")
    # Megatron lets these two differ in shape from the model, and fills the gap with zeros.
    for name in stored.keys() & {prefix + EMBEDDING, prefix + HEAD}:
        rows, width = stored[name].global_shape
        check_vocab(rows, hf)
        if width != hf["hidden_size"]:
            raise ValueError(f"{name} is {width} wide, not {hf['hidden_size']}")
    tp = groups.get_tensor_model_parallel_world_size()
    model = build(hf, -(-hf["vocab_size"] // tp) * tp)
    if extra_state == "engine" and (absent := engine_items(model, prefix) - stored_keys(folder)):
        raise ValueError(f"missing for Transformer Engine: {sorted(absent)[:5]}")

    metadata = CommonState().load_common(str(folder)).get("content_metadata") or {}
    metadata["dp_cp_group"] = groups.get_data_parallel_group(with_context_parallel=True)
    wanted = model.sharded_state_dict(prefix, metadata=metadata)
    if extra_state == "ignore":
        wanted = {key: value for key, value in wanted.items() if "_extra_state" not in key}
    for entry in nested_values(wanted):
        if isinstance(entry, dist.ShardedTensor | dist.mapping.ShardedTensorFactory):
            entry.data.detach().fill_(torch.nan)
    state, spare, missing = dist.load({"model": wanted}, str(folder), None, CommonState(), strict="return_all")
    spare = [key for key in spare if not NOT_WEIGHTS.search(key)]
    if missing or spare:
        raise ValueError(f"missing: {sorted(missing)[:5]}, spare: {sorted(spare)[:5]}")
    model.load_state_dict({key.removeprefix(prefix): value for key, value in state["model"].items()})
    if holes := [name for name, weight in model.named_parameters() if weight.isnan().any()]:
        raise ValueError(f"not a number, or not covered by any chunk: {holes[:5]}")
    return model


def load_rank_file(folder: Path, hf: dict[str, Any]) -> GPTModel:
    """Read this rank's file as Megatron-LM does; its training package is not part of Core."""
    tp, pp = groups.get_tensor_model_parallel_world_size(), groups.get_pipeline_model_parallel_world_size()
    name = f"mp_rank_{groups.get_tensor_model_parallel_rank():02d}"
    if pp > 1:
        name += f"_{groups.get_pipeline_model_parallel_rank():03d}"
    if groups.get_expert_model_parallel_world_size() > 1:
        name += f"_{groups.get_expert_model_parallel_rank():03d}"
    saved = torch.load(folder / name / "model_optim_rng.pt", map_location="cpu", weights_only=True)
    if int(saved.get("checkpoint_version", 0)) != 3:
        raise ValueError(f"{name}: checkpoint_version is {saved.get('checkpoint_version')}, not 3.x")
    expected = {key: hf[key] for key in ("hidden_size", "num_attention_heads")}
    expected |= {
        "num_layers": hf["num_hidden_layers"],
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
    }
    for key, value in expected.items():
        if (found := getattr(saved["args"], key, None)) != value:
            raise ValueError(f"{name}: args.{key} is {found}, not {value}")

    state = {}
    for key, value in saved["model"].items():
        state[GROUPED_EXPERT.sub(r"experts.local_experts.\2.\1.weight", key)] = value
    table = state.get(EMBEDDING, state.get(HEAD))
    if table is None and (groups.is_pipeline_first_stage() or groups.is_pipeline_last_stage()):
        raise ValueError(f"{name}: missing {EMBEDDING if groups.is_pipeline_first_stage() else HEAD}")
    uneven = {
        f"num_layers_in_{end}_pipeline_stage": getattr(saved["args"], f"decoder_{end}_pipeline_num_layers", None)
        for end in ("first", "last")
    }
    model = build(hf, hf["vocab_size"] * tp if table is None else check_vocab(len(table) * tp, hf), **uneven)
    absent, spare = model.load_state_dict(state, strict=False)
    if wrong := [
        key for key in absent + spare if "_extra_state" not in key or not saved["args"].__dict__.get("moe_grouped_gemm")
    ]:
        raise ValueError(f"{name}: missing or spare: {wrong[:5]}")
    return model


def saved_grid(folder: Path) -> tuple[int, int, int]:
    args = torch.load(min(folder.glob("mp_rank_*/model_optim_rng.pt")), "cpu", weights_only=True, mmap=True)["args"]
    return (
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        getattr(args, "expert_model_parallel_size", 1),
    )


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--config", type=Path, required=True, help="the Hugging Face config.json of the same model")
    parser.add_argument("--logits", required=True, help="gets one float32 tensor, logits[position, token]")
    parser.add_argument("--ids", default="5,9,17,4,33,21,8,12")
    for axis in ("tp", "pp", "ep"):
        parser.add_argument(f"--{axis}", type=int, help="default: 1, or what per-rank files are saved with")
    parser.add_argument(
        "--extra-state",
        choices=("cpu", "engine", "ignore"),
        default="cpu",
        help="the _extra_state items torch_dist must hold: those Core asks for here, also those for a GPU, or none",
    )
    args = parser.parse_args(argv)
    args.folder, args.prefix = locate(args.checkpoint)
    args.sharded = dist.check_is_distributed_checkpoint(str(args.folder))
    if not args.sharded and not any(args.folder.glob("mp_rank_*/model_optim_rng.pt")):
        sys.exit(f"{args.folder} holds neither metadata.json nor mp_rank_*/model_optim_rng.pt")
    tp, pp, ep = (1, 1, 1) if args.sharded else saved_grid(args.folder)
    args.grid = (args.tp or tp, args.pp or pp, args.ep or ep)
    return args


def run(args: argparse.Namespace) -> None:
    hf = usual_names(json.loads(args.config.read_text()))
    try:
        if args.sharded:
            model = load_torch_dist(args.folder, args.prefix, hf, args.extra_state)
        else:
            model = load_rank_file(args.folder, hf)
        logits = forward(model, [int(token) for token in args.ids.split(",")])
    except Exception as error:
        raise RuntimeError(f"{args.checkpoint}: {error}") from error
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        save_file({"logits": logits[:, : hf["vocab_size"]].contiguous()}, args.logits)


def main() -> None:
    lines = json.loads(Path(sys.argv[2]).read_text()) if sys.argv[1:2] == ["--batch"] else [sys.argv[1:]]
    jobs = [parse(line) for line in lines]
    for grid in sorted({job.grid for job in jobs}):
        try:
            cpu.run_ranks(lambda grid=grid: [run(job) for job in jobs if job.grid == grid], *grid)
        except torch.multiprocessing.ProcessRaisedException as error:
            sys.exit(f"Megatron did not load it cleanly:{error}")


if __name__ == "__main__":
    main()
