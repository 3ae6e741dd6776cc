"""Megatron rank files, read and rewritten by torch itself."""

import argparse
import signal

import torch


class AttnBackend(int):
    """Stands in for an enum among the args of the fixtures."""


ARGS_GLOBALS = [argparse.Namespace, signal.Signals, (AttnBackend, "megatron.core.transformer.enums.AttnBackend")]


def rank_path(folder, rank):
    return folder / "release" / f"mp_rank_{rank}" / "model_optim_rng.pt"


def load(path):
    with torch.serialization.safe_globals(ARGS_GLOBALS):
        return torch.load(path, weights_only=True)


def load_rank(folder, rank):
    return load(rank_path(folder, rank))


def edit_ranks(folder, change, only="*"):
    """Call `change(saved)` on each rank's content, and save it with torch."""
    paths = sorted(folder.glob(f"release/mp_rank_{only}/model_optim_rng.pt"))
    assert paths
    for path in paths:
        saved = load(path)
        change(saved)
        torch.save(saved, path)


def edit_args(folder, remove=(), **fields):
    def change(saved):
        kept = {name: value for name, value in vars(saved["args"]).items() if name not in remove}
        saved["args"] = argparse.Namespace(**kept | fields)

    edit_ranks(folder, change)
