"""How `--help` is laid out: examples first, and then commands and options by what they are for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cyclopts.help import DefaultFormatter, HelpPanel

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions

_TO_MEGATRON = "convert Qwen/Qwen3-8B out/qwen --to megatron --tp 2 --pp 2"
_WATCH = "watch add qwen 'hf://Qwen/Qwen3-*' --destination 's3://models/{name}/{revision}' --to megatron"
EXAMPLES = {
    "": (_TO_MEGATRON, "inspect out/qwen", "diff Qwen/Qwen3-8B out/qwen", "up", "convert --help"),
    "convert": (
        _TO_MEGATRON,
        "convert out/qwen s3://models/qwen --to hf --dtype bf16 --dry-run",
        "convert Qwen/Qwen3-8B out/short --layers 2 --set max_position_embeddings=4096",
        "convert Qwen/Qwen3-8B out/tiny --layers 2 --fill random --set hidden_size=64 --set vocab_size=512",
    ),
    "run": ("run jobs.yaml --dry-run", "run jobs.yaml --submit --overwrite"),
    "inspect": ("inspect Qwen/Qwen3-8B", "inspect out/qwen --verify"),
    "diff": ("diff Qwen/Qwen3-8B out/qwen", "diff out/fp32 out/bf16 --atol 0.01 --tensors"),
    "up": ("up", "up --port 4300 --secret HF_TOKEN=hf-token"),
    "deploy": ("deploy --gpu-limit 4 --notify slack-webhook/alerts",),
    "worker": ("worker cpu --limit 4 --cache-dir /scratch/cache", "worker gpu"),
    "jobs": ("jobs --failed", "jobs 3f2a9c1e --report run.html"),
    "retry": ("retry 3f2a9c1e --overwrite", "retry 3f2a9c1e --tp 2 --unset pp", "retry --failed"),
    "watch": (_WATCH, "watch list", "watch check qwen --dry-run", "watch remove qwen"),
    "watch add": (_WATCH, "watch add run /runs/llama --destination '/exports/{revision}' --to hf --backfill"),
    "cache": ("cache", "cache prune --older-than 30"),
}
GROUPS = {
    "Checkpoints": "convert run inspect diff",
    "The service": "up deploy worker jobs retry watch",
    "Other commands": "cache compat --help --version",
    "": "",  # a command's own options
    "The model": "--to --layers --experts --dtype --quantize --lora --fill --set --optimizer",
    "Parallel layout": "--tp --pp --ep --etp --pp-split-rank --first-stage-layers --last-stage-layers --vocab-multiple",
    "The output's files": "--max-shard-size --crc --tokenizer --include --exclude --public",
    "What the source does not say": "--config --base --model-type --checkpoint-name --megatron-legacy "
    "--old-rotary-layout --fused-order",
    "How to run": "--validate --overwrite --allow --dry-run --direct --submit --memory --stream --staging --workers",
    "What to show": "--json --report --tensors",
    "Kept on the server": "--cpu-limit --gpu-limit --gpu-wait --without-gpu --share-wait --crash-retries --notify "
    "--secret",
    "This machine": "--cache-dir --native-python --trust-remote-code",
}
GROUP_OF = {name: title for title, names in GROUPS.items() for name in names.split()}
LONGEST_UNGROUPED = 6


def examples(arguments: Sequence[str]) -> str:
    """For the command that the arguments start with. They are never wrapped, so that they can be copied."""
    lines = next(EXAMPLES[name] for count in (2, 1, 0) if (name := " ".join(arguments[:count])) in EXAMPLES)
    return "".join(["Examples:\n", *(f"  ckptflow {line}\n" for line in lines)])


class Grouped(DefaultFormatter):
    """The options of a recipe are fields of a model that knows nothing of the command line, so they are sorted here."""

    def __call__(self, console: "Console", options: "ConsoleOptions", panel: HelpPanel) -> None:
        if len(panel.entries) <= LONGEST_UNGROUPED:
            super().__call__(console, options, panel)
            return
        homes = [next(filter(None, map(GROUP_OF.get, entry.names)), "") for entry in panel.entries]
        for title, names in GROUPS.items():
            if entries := [entry for entry, home in zip(panel.entries, homes, strict=True) if home == title]:
                entries.sort(key=lambda entry: f"{names} ".find(f"{entry.names[0]} ") if entry.names else 0)
                super().__call__(console, options, panel.copy(title=title or panel.title, entries=entries))
