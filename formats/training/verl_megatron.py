"""verl's Megatron backend: a bare torch_dist checkpoint in dist_ckpt/, with the config and tokenizer beside it."""

from dataclasses import replace
from typing import Any

from ...model import Checkpoint
from ...storage import Folder
from .. import megatron
from ..base import SourceOptions, Sureness
from ..megatron import torch_dist
from . import runs, surroundings

BARE = megatron.WRITERS[0].reader


def detect(folder: Folder) -> Sureness:
    if not (folder.location.endswith("/dist_ckpt") and torch_dist.is_present(folder) and (step := runs.above(folder))):
        return Sureness.NONE
    return Sureness.NONE if step.listing.folders.isdisjoint(surroundings.VERL_FOLDERS) else Sureness.CERTAIN


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    found = surroundings.described(folder, options, options.own.get("base"))
    checkpoint = BARE.read(folder, replace(options, config=found.config or None))
    checkpoint = replace(checkpoint, side_files=found.side_files, dropped=checkpoint.dropped + found.dropped)
    if (step := runs.above(folder)) and "adapter_checkpoint" in step.listing.folders:
        cause = f"{step} has a LoRA adapter in adapter_checkpoint/, in a layout that ckptflow does not read."
        return checkpoint.risk(
            "unmerged-adapter", f"{cause} Export it with Megatron-Bridge, and give that as the source."
        )
    return checkpoint


READER = replace(BARE, name="verl-megatron", detect=detect, read=read, takes=("base",), written_as="hf")
