"""Build the model of a Megatron-Bridge folder from its run_config.yaml, with Bridge's own classes, and save its logits.

Bridge shares NeMo's environment. Its training package needs a GPU, so Core's loader reads the weights.
The argument after `--batch` is a JSON list of command lines: CHECKPOINT --logits OUT.
"""

import importlib.util
import json
import os
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import cpu  # first: it prepares torch for Megatron
import torch
import yaml
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.process_groups_config import ProcessGroupCollection
from safetensors.torch import save_file

IDS = [5, 9, 17, 4, 33, 21, 8, 12]


def rotary_forward(self, length, offset=0, packed_seq=False, _cp_group=None, forward=RotaryEmbedding.forward):
    """Bridge's Gemma 3 passes a group for context parallelism, which Core takes from version 0.16 on."""
    return forward(self, length, offset, packed_seq)


def open_packages() -> None:
    """Their __init__ files import every model and trainer, and with those the GPU libraries."""
    root = Path(importlib.util.find_spec("megatron.bridge").submodule_search_locations[0])
    for folder in ("", "models", "models/gemma", "training", "training/tokenizers"):
        package = types.ModuleType(".".join(["megatron", "bridge", *Path(folder).parts]))
        package.__path__ = [str(root / folder)]
        sys.modules[package.__name__] = package
    sys.modules["megatron.core.post_training.modelopt.gpt.model_specs"] = MagicMock()


@torch.no_grad()
def logits(iteration: Path) -> torch.Tensor:
    from megatron.bridge.utils.instantiate_utils import InstantiationMode, instantiate

    for name in [name for name in os.environ if name.startswith("NVTE_")]:  # each model sets its own
        del os.environ[name]
    run_config = yaml.safe_load((iteration / "run_config.yaml").read_text())
    instantiate(run_config["tokenizer"], mode=InstantiationMode.STRICT)
    provider = instantiate(run_config["model"], mode=InstantiationMode.STRICT)
    provider.use_cpu_initialization, provider.perform_initialization = True, False
    provider.apply_rope_fusion = provider.gradient_accumulation_fusion = False
    provider.finalize()
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    model = provider.provide(pre_process=True, post_process=True)
    wanted = model.sharded_state_dict(metadata=dist_checkpointing.load_content_metadata(str(iteration)))
    model.load_state_dict(dist_checkpointing.load({"model": wanted}, str(iteration))["model"])
    cpu.in_float32(model)
    positions = torch.arange(len(IDS))
    return model.eval()(torch.tensor([IDS]), positions[None], (positions[:, None] < positions)[None, None])[0]


def main() -> None:
    open_packages()
    RotaryEmbedding.forward = rotary_forward
    torch.distributed.init_process_group()
    parallel_state.initialize_model_parallel()
    for checkpoint, _, saved in json.loads(Path(sys.argv[2]).read_text()):
        try:
            save_file({"logits": logits(Path(checkpoint, "iter_0000000")).contiguous()}, saved)
        except Exception as error:
            raise RuntimeError(f"{checkpoint}: {error}") from error


if __name__ == "__main__":
    main()
