"""Formats that are one file. They plan it as `model.nemo` or `model.ckpt`, with any companions as `model.ckpt.*`.

A destination with that suffix is the file itself, and only it, its companions and its record belong to the job.
Any other destination is a folder that holds them.
"""

from collections.abc import Collection
from dataclasses import replace

from ...formats import ONE_FILE_SUFFIXES, Output
from ..plan.planning import Blueprint
from ..plan.units import make_plan
from ..record import record_name

STEM = "model"


def file_name_in(location: str, output: Output) -> str | None:
    """The name of the file, if the location is one."""
    name = location.rpartition("/")[2]
    suffix = _suffix(name)
    return name if suffix and any(planned == STEM + suffix for planned, _ in output.files()) else None


def renamed(blueprint: Blueprint, name: str, unit_size: int) -> Blueprint:
    output, planned = blueprint.plan.output, f"{STEM}{_suffix(name)}"
    groups = [{_moved(path, planned, name): segments for path, segments in group.items()} for group in output.groups]
    how_to_load = output.how_to_load.replace(f"{{destination}}/{planned}", "{destination}")
    return replace(blueprint, plan=make_plan(replace(output, groups=groups, how_to_load=how_to_load), unit_size))


def own_names(name: str, paths: Collection[str]) -> set[str]:
    """What belongs to the destination in the folder around it. A `NAME.bak` does not."""
    return {name, record_name(name), *(path.partition("/")[0] for path in paths if path.startswith(f"{name}."))}


def _moved(path: str, planned: str, name: str) -> str:
    return name + (path.removeprefix(planned) if path.startswith(planned) else f".{path}")


def _suffix(name: str) -> str | None:
    return next((suffix for suffix in ONE_FILE_SUFFIXES if name.endswith(suffix)), None)
