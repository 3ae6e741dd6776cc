"""Hold rank files against what Core has in each rank's memory, once it has loaded the same model from a Bridge folder.

The argument of --batch is a JSON list of command lines, which is replaced with their failures:

    BRIDGE_FOLDER --hf HF_DIR RANK_FILES [--tp N] [--pp N] [--ep N] [--etp N] [--set FIELD=JSON]
"""

import argparse
from unittest.mock import patch

import cpu  # first: it prepares torch for Megatron
import oracle
import torch
from megatron.bridge import AutoBridge
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import get_checkpoint_name


def compare(args: argparse.Namespace) -> None:
    model = unwrap_model(oracle.load(AutoBridge.from_hf_pretrained(str(args.hf)), args, {})[0])
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(get_checkpoint_name(args.out, 0, release=True))["model"]
    held = model.state_dict_for_save_checkpoint()
    weights = {name: tensor for name, tensor in held.items() if tensor is not None and "_extra_state" not in name}
    faults = {
        "missing": weights.keys() - saved.keys(),
        "spare": saved.keys() - held.keys(),
        "different": {
            name
            for name in weights.keys() & saved.keys()
            if not torch.equal(weights[name].float(), saved[name].float())
        },
    }
    if any(faults.values()):
        raise ValueError("; ".join(f"{fault}: {sorted(names)[:8]}" for fault, names in faults.items() if names))


def run(words: list[str]) -> None:
    args = oracle.parse(["export", *words])
    cpu.run_ranks(lambda: compare(args), args.tp, args.pp, args.ep, args.etp)


if __name__ == "__main__":
    with patch.object(oracle, "run", run):
        oracle.main()
