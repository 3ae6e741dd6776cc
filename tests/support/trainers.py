"""The checkpoints of FSDP, verl, DeepSpeed and torchtitan in training.tar.xz, and ways to make runs of them."""

import shutil
import tarfile
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from support.environment import ROOT
from support.jobs import made
from support.models import assert_same_weights

CASES = [
    *("accelerate-sharded", "dcp-fsdp2", "dcp-fsdp2-moe", "torchtitan", "torchtitan-fused"),
    *("verl-fsdp2", "zero1", "zero2", "zero3"),
]


@cache
def _unpacked():
    folder = tempfile.TemporaryDirectory(prefix="training-")
    with tarfile.open(ROOT / "tests" / "fixtures" / "training.tar.xz") as archive:
        archive.extractall(folder.name, filter="data")
    return folder


def case(name):
    return Path(_unpacked().name, name)


def copy(name, folder, part=""):
    return shutil.copytree(case(name) / "checkpoint" / part, folder)


def with_config(name, folder):
    shutil.copy(case(name) / "hf/config.json", folder)
    return folder


def save_dcp(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def edit_saved(path, change):
    """For a torch.save file without classes that this environment lacks."""
    change(saved := torch.load(path, weights_only=False))
    torch.save(saved, path)


def assert_exported_as_saved(model, folder):
    """The model's state dict, in a distributed checkpoint, becomes what `save_pretrained` writes."""
    model.save_pretrained(folder / "saved")
    save_dcp({"model": model.state_dict()}, folder / "run")
    assert_same_weights(made(folder / "run", folder / "out", config=folder / "saved"), folder / "saved")
