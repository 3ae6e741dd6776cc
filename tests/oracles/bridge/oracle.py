"""Run Megatron-Bridge and Megatron-Core on the CPU.

    import HF_DIR OUT                       write the checkpoint that Bridge makes of a Hugging Face folder
    export CHECKPOINT --hf HF_DIR OUT       load strictly, and write OUT/model.safetensors by Bridge's mapping
    CHECKPOINT --hf HF_DIR --logits OUT     load strictly, and save the logits
    --batch FILE                            run a JSON list of such lines, and replace it with their failures

The model is built from the checkpoint's run_config.yaml or, without one, from the config.json in HF_DIR.
"""

import argparse
import inspect
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cpu  # first: it prepares torch for Megatron
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing
from megatron.core import dist_checkpointing as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.utils import unwrap_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, DeepseekV3Config, Glm4MoeConfig

Model = list[torch.nn.Module]
NOT_WEIGHTS = re.compile(r"^(optimizer|chained_\d+|rng_state|rerun_state|common_state)|_extra_state")
# For the forward pass alone: these choose kernels and precision, and no tensor's name or shape.
PLAIN_KERNELS = {
    "apply_rope_fusion": False,
    "bias_activation_fusion": False,
    "cross_entropy_loss_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "moe_shared_expert_overlap": False,
    "moe_token_dispatcher_type": "allgather",
    "gradient_accumulation_fusion": False,
    "recompute_modules": [],
    "bf16": False,
    "fp16": False,
    "params_dtype": torch.float32,
    "pipeline_dtype": torch.float32,
}


# These releases ship their config's class as code of their own, which the oracle does not run.
STAND_INS = {"kimi_k2": DeepseekV3Config, "sarvam_mla": DeepseekV3Config, "sarvam_moe": Glm4MoeConfig}


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    fields = {name: json.loads(value) for name, _, value in (word.partition("=") for word in args.set)}
    return fields | {
        "tensor_model_parallel_size": args.tp,
        "expert_tensor_parallel_size": args.etp,
        "pipeline_model_parallel_size": args.pp,
        "expert_model_parallel_size": args.ep,
    }


def build(bridge: AutoBridge, settings: dict[str, Any], load_weights: bool) -> Model:
    """Take the route that AutoBridge.import_ckpt takes for this family, at any parallel layout."""
    by_builder = bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION
    config = bridge.get_model_config() if by_builder else bridge.to_megatron_provider(load_weights)
    for name, value in (settings | {"use_cpu_initialization": True}).items():
        setattr(config, name, value)
    if by_builder:
        return bridge.get_model(config, load_weights=load_weights, wrap_with_ddp=False, mixed_precision_wrapper=None)
    config.finalize()
    return config.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)


def refuse_holes(model: Model) -> None:
    if holes := [
        name for name, weight in model[0].state_dict().items() if torch.is_tensor(weight) and weight.isnan().any()
    ]:
        raise ValueError(f"not a number, or never filled: {holes[:5]}")


def load_strictly(
    wanted: dict[str, Any], folder: str, strategy: Any, core_load: Any = dist.load, **_: Any
) -> dict[str, Any]:
    """Core's loader, which Bridge would let pass over spare tensors and gaps between chunks."""
    parts = [entry.build() if isinstance(entry, ShardedTensorFactory) else entry for entry in nested_values(wanted)]
    tensors = [entry for entry in nested_values(parts) if isinstance(entry, dist.ShardedTensor)]
    if absent := {entry.key for entry in tensors} - dist.load_tensors_metadata(folder).keys():
        raise ValueError(f"missing: {sorted(absent)[:8]}")
    for entry in tensors:
        if entry.data.is_floating_point():
            entry.data.detach().fill_(torch.nan)
    # In Bridge's Falcon-H1, every TP rank claims the last norm's empty state, which Core's check of the ranks refuses.
    is_checked = not any(".mamba_mixer." in entry.key for entry in tensors)
    state, spare, missing = core_load(
        wanted, folder, strategy, validate_access_integrity=is_checked, strict="return_all"
    )
    spare = [key for key in spare if not NOT_WEIGHTS.search(key)]
    if missing or spare:
        raise ValueError(f"missing: {sorted(missing)[:8]}, spare: {sorted(spare)[:8]}")
    return state


def locate(path: Path) -> Path:
    if (tracker := path / "latest_checkpointed_iteration.txt").is_file():
        step = tracker.read_text().strip()
        return path / (step if step == "release" else f"iter_{int(step):07d}")
    return path


def load(bridge: AutoBridge, args: argparse.Namespace, settings: dict[str, Any]) -> Model:
    folder = locate(args.checkpoint)
    with patch.object(dist, "load", load_strictly):
        if (folder / "run_config.yaml").is_file() and not args.ignore_run_config:
            model = bridge.load_megatron_model(
                args.checkpoint, mp_overrides=overrides(args) | settings, wrap_with_ddp=False
            )
        else:
            model = build(bridge, overrides(args) | settings, load_weights=False)
            checkpointing._load_model_weights_from_checkpoint(str(folder), model)
    refuse_holes(model)
    return model


def import_checkpoint(bridge: AutoBridge, args: argparse.Namespace) -> None:
    model = build(bridge, overrides(args), load_weights=True)
    refuse_holes(model)
    tokenizer = str(args.hf) if (args.hf / "tokenizer_config.json").is_file() else None
    bridge.save_megatron_model(model, str(args.out), hf_tokenizer_path=tokenizer)


def compare(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    twin = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    shared = tensors.keys() & twin.keys()
    faults = {
        "not exported": twin.keys() - shared,
        "only exported": tensors.keys() - shared,
        "different": {name for name in shared if not torch.equal(tensors[name].double(), twin[name].double())},
    }
    if any(faults.values()):
        raise ValueError(
            "; ".join(f"{len(names)} {fault}: {sorted(names)[:8]}" for fault, names in faults.items() if names)
        )
    print(f"{len(twin)} tensors are equal")


def export_checkpoint(bridge: AutoBridge, args: argparse.Namespace) -> None:
    exported = bridge.export_hf_weights(load(bridge, args, {}), cpu=True, show_progress=False)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in exported}
    if torch.distributed.get_rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        save_file(tensors, args.out / "model.safetensors", {"format": "pt"})
        shutil.copyfile(args.hf / "config.json", args.out / "config.json")
        if args.compare:
            compare(tensors, args.hf)


@torch.no_grad()
def save_logits(bridge: AutoBridge, args: argparse.Namespace) -> None:
    model = unwrap_model(load(bridge, args, PLAIN_KERNELS)[0]).float().eval()
    ids = torch.tensor([[int(token) for token in args.ids.split(",")]])
    if type(model).__name__ == "Exaone45Model":  # it hands its prediction layer no ids, even after its own import
        model.language_model.mtp_process, model.language_model.config.mtp_num_layers = False, None
    kinds = {name: 0 * ids for name in inspect.signature(model.forward).parameters if name == "mm_token_type_ids"}
    output = model(input_ids=ids, position_ids=torch.arange(ids.shape[1])[None], attention_mask=None, **kinds)
    logits = (output[0] if isinstance(output, tuple) else output)[0]
    vocab = bridge.hf_pretrained.config.get_text_config().vocab_size
    save_file({"logits": logits[:, :vocab].float().contiguous()}, args.logits)


def parse(words: list[str]) -> argparse.Namespace:
    verb = words.pop(0) if words[:1] in (["import"], ["export"]) else None
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    if verb == "import":
        parser.add_argument("hf", type=Path)
    else:
        parser.add_argument("checkpoint", type=Path)
        parser.add_argument("--hf", type=Path, required=True, help="the same model as a Hugging Face folder")
        parser.add_argument("--ignore-run-config", action="store_true", help="build the model from --hf in any case")
    if verb:
        parser.add_argument("out", type=Path)
        for axis in ("tp", "pp", "ep"):
            parser.add_argument(f"--{axis}", type=int, default=1)
        parser.add_argument("--etp", type=int, help="the experts' tensor-parallel size; default: --tp")
    else:
        parser.add_argument("--logits", required=True, help="gets one float32 tensor, logits[position, token]")
        parser.add_argument("--ids", default="5,9,17,4,33,21,8,12")
        parser.set_defaults(tp=1, pp=1, ep=1, etp=1)
    parser.add_argument(
        "--set", action="append", default=[], metavar="FIELD=JSON", help="change a field of Megatron's config"
    )
    if verb == "export":
        parser.add_argument("--compare", action="store_true", help="fail unless the result equals the tensors of --hf")
    parser.set_defaults(run={"import": import_checkpoint, "export": export_checkpoint, None: save_logits}[verb])
    args = parser.parse_args(words)
    args.etp = args.etp or args.tp
    return args


def run(words: list[str]) -> None:
    args = parse(words)
    cpu.run_ranks(
        lambda: args.run(AutoBridge.from_hf_pretrained(str(args.hf)), args), args.tp, args.pp, args.ep, args.etp
    )


def main() -> None:
    for name, base in STAND_INS.items():
        own = {"model_type": name, "rope_theta": property(lambda config: config.rope_parameters["rope_theta"])}
        AutoConfig.register(name, type(base.__name__, (base,), own))
    failures = {}
    for at, words in enumerate(
        json.loads(Path(sys.argv[2]).read_text()) if sys.argv[1] == "--batch" else [sys.argv[1:]]
    ):
        try:
            run(words)
        except torch.multiprocessing.ProcessRaisedException as error:
            failures[at] = str(error)[-3000:]
    if sys.argv[1] == "--batch":
        Path(sys.argv[2]).write_text(json.dumps(failures))
    elif failures:
        sys.exit(f"Megatron-Bridge failed:{failures[0]}")


if __name__ == "__main__":
    main()
