"""Train in Megatron-LM on the CPU, with the distributed optimizer, and judge whether a checkpoint resumes.

  train OUT    trains --steps steps, saves OUT/checkpoint, and notes the next three losses in OUT/losses.json
  CHECKPOINT   resumes from that load directory, optimizer included, and notes the next three losses in --losses
  --batch FILE runs a JSON list of such command lines, and replaces it with their failures

Both also note the counters and a hash of every weight, master weight and moment, as they are at the checkpoint.
"""

import argparse
import contextlib
import io
import json
import os
import shlex
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import cpu  # first: it prepares torch for Megatron
import rank
import recipe
import torch

SHARDINGS = {
    "dp_reshardable": "",
    "fully_reshardable": "--dist-ckpt-optim-fully-reshardable",
    "torch": "--ckpt-format torch",
}
COUNTERS = ("iteration", "consumed_samples", "scheduler_samples", "adam_steps")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("path", type=Path, metavar="train OUT | CHECKPOINT")
    add("--config", type=Path, required=True, help="the model's Hugging Face config.json")
    for axis in ("tp", "pp", "ep"):
        add(f"--{axis}", type=int, default=1)
    add("--dp", type=int, help="as Megatron counts it: there are tp * pp * dp ranks, and ep divides dp (default: ep)")
    add("--dtype", choices=("bf16", "fp32"), default="bf16", help="of the weights; the masters are float32")
    add("--flags", default="", help="more flags for Megatron-LM, as in --flags='--ddp-bucket-size 5000'")
    add("--model-flags", help="the flags that build the model, in place of those that --config gives")
    add("--verbose", action="store_true", help="show Megatron-LM's log")
    add = parser.add_argument_group("train").add_argument
    add("--steps", type=int, default=5, choices=range(3, 18), metavar="3..17")
    add("--sharding", choices=SHARDINGS, default="dp_reshardable")
    add("--seed", type=int, default=1, help="of the first weights; the data is always the same")
    add = parser.add_argument_group("resume").add_argument
    add("--losses", type=Path, help="where to write the result")
    add("--expect", type=Path, help="a losses.json: fail unless the counters and hashes are equal, and the losses near")
    add("--tolerance", type=float, default=0.005)
    add("--zero-moments", action="store_true", help="clear Adam's moments after loading, as a control")
    add("--weights-only", action="store_true", help="accept a checkpoint without optimizer state")
    train = argv[:1] == ["train"]
    return parser.parse_args(argv[train:], argparse.Namespace(train=train))


def rank_file_flags(checkpoint: Path) -> str:
    """What a user must pass for these rank files: Megatron-LM's default is grouped experts and a saved RNG state."""
    file = next(checkpoint.glob("*/mp_rank_*/model_optim_rng.pt"), None)
    if not file:
        return ""
    with zipfile.ZipFile(file) as archive:
        names = b"".join(archive.read(entry) for entry in archive.namelist() if entry.endswith("data.pkl"))
    flags = "--ckpt-format torch" + " --no-moe-grouped-gemm" * (b".local_experts." in names)
    return flags + " --no-load-rng" * (b"random_rng_state" not in names)


def megatron_flags(args: argparse.Namespace, hf: dict[str, Any]) -> list[str]:
    flags = [
        args.model_flags or recipe.model_flags(hf),
        recipe.TRAINING_FLAGS,
        recipe.CPU_FLAGS,
        recipe.expert_flags(args.tp) if hf.get("num_local_experts") else "",
        f"--tensor-model-parallel-size {args.tp} --pipeline-model-parallel-size {args.pp}",
        f"--expert-model-parallel-size {args.ep} --vocab-size {hf['vocab_size']} --seed {args.seed}",
        "--bf16" if args.dtype == "bf16" else "",
    ]
    if args.train:
        flags += [f"--save checkpoint --save-interval {args.steps}", SHARDINGS[args.sharding]]
    else:
        flags += ["--load", shlex.quote(str(args.path)), "--exit-on-missing-checkpoint"]
        flags += [rank_file_flags(args.path), "--dist-ckpt-strictness raise_unexpected"]
    return shlex.split(" ".join([*flags, args.flags]))


def differences(found: dict[str, Any], expected: dict[str, Any], tolerance: float) -> list[str]:
    faults = [f"{name} is {found[name]}, not {expected[name]}" for name in COUNTERS if found[name] != expected[name]]
    keys = sorted(found["state"].keys() | expected["state"].keys())
    if wrong := [key for key in keys if found["state"].get(key) != expected["state"].get(key)]:
        faults.append(f"{len(wrong)} of {len(keys)} tensors differ: {', '.join(wrong[:4])}")
    gaps = [abs(a - b) for a, b in zip(found["losses"], expected["losses"], strict=True)]
    print("differences:", *(f"{gap:.1e}" for gap in gaps))
    if not all(gap <= tolerance for gap in gaps):
        faults.append(f"the losses differ by up to {max(gaps):.2g}")
    return faults


def main(argv: list[str]) -> None:
    args = parse(argv)
    hf = json.loads(args.config.read_text())
    if args.train:
        args.path.mkdir(parents=True)
        shutil.copy(args.config, args.path / "config.json")
        os.chdir(args.path)  # the checkpoint records the path that it was saved to
        args.losses = Path("losses.json")
    elif not (args.path / "latest_checkpointed_iteration.txt").is_file():
        sys.exit(f"{args.path} has no latest_checkpointed_iteration.txt")
    flags, size = megatron_flags(args, hf), args.tp * args.pp * (args.dp or args.ep)
    results = torch.multiprocessing.get_context("fork").SimpleQueue()

    def work() -> None:
        watcher = rank.Watcher(
            hf["vocab_size"], args.steps if args.train else None, args.weights_only, args.zero_moments
        )
        with contextlib.redirect_stdout(sys.stdout if args.verbose else io.StringIO()):
            rank.run(flags, watcher)
        if torch.distributed.get_rank() == size - 1:
            results.put(watcher.result)

    try:
        cpu.run_ranks(work, size)
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        sys.exit(f"Megatron-LM failed: {error}")
    if results.empty():
        sys.exit("Megatron-LM left without training; --verbose shows why")
    result = results.get()
    print("losses:", *result["losses"])
    if args.losses:
        args.losses.write_text(json.dumps(result, indent=1) + "\n")
    if args.expect and (faults := differences(result, json.loads(args.expect.read_text()), args.tolerance)):
        sys.exit("\n".join(faults))


def run_batch(batch: Path) -> None:
    failures = {}
    for at, words in enumerate(json.loads(batch.read_text())):
        try:
            main(words)
        except SystemExit as error:
            failures[at] = str(error)[-3000:]
    batch.write_text(json.dumps(failures))


if __name__ == "__main__":
    run_batch(Path(sys.argv[2])) if sys.argv[1:2] == ["--batch"] else main(sys.argv[1:])
