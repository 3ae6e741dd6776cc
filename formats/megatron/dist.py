"""The `megatron` format: a Megatron-LM load directory that holds a torch_dist checkpoint, or a bare one."""

from dataclasses import replace
from typing import Any

from ...containers.torch.pickle_reader import fields_of
from ...model import Checkpoint, Role
from ...storage import Folder
from ..base import Output, SourceOptions, Sureness, TargetOptions
from . import bridge, torch_dist
from .directory import iteration_folder
from .load_directory import LoadDirectory
from .resume import from_dist
from .settings import args
from .settings.stated_settings import StatedSettings
from .target import Target


def detect(folder: Folder) -> Sureness:
    return Sureness.HINT if bridge.detect(folder) else torch_dist.sureness(iteration_folder(folder))


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    weights = torch_dist.DistWeights(iteration_folder(folder))
    saved = fields_of(weights.common.get("args"))
    checkpoint = weights.described(folder, lambda: args.read(saved) if saved else StatedSettings(), options)
    return replace(checkpoint, saved_run=from_dist.saved_run(weights, checkpoint.layout))


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    target = Target(checkpoint, options.layout)
    directory = LoadDirectory(target, "torch_dist", options.storage)
    return directory.output(torch_dist.plan(target, directory.common_state()))
