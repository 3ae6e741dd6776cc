"""Which rank files a layout has, and which share of the model each holds."""

import math
import re
from typing import NamedTuple

from ...errors import BadInputError
from ...model import Layout

RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")


class Rank(NamedTuple):
    """`tp` numbers its slice of the dense tensors, `ep` its run of experts, and `etp` its slice of those."""

    folder: str
    tp: int
    ep: int
    etp: int


def stage_ranks(layout: Layout, stage: int) -> list[Rank]:
    """Core counts a stage's processes twice: by TP for the dense tensors, and by ETP and then EP for the experts."""
    tp, ep, etp = layout.tp, layout.ep, layout.etp or layout.tp
    ranks = []
    for process in range(math.lcm(tp, ep * etp)):
        expert_rank = process // etp % ep
        suffix = (f"_{stage:03d}" if layout.pp > 1 else "") + (f"_{expert_rank:03d}" if ep > 1 else "")
        ranks.append(Rank(f"mp_rank_{process % tp:02d}{suffix}", process % tp, expert_rank, process % etp))
    if len({rank.folder for rank in ranks}) < len(ranks):
        raise BadInputError(
            f"Rank files cannot hold ETP {etp} with TP {tp} and EP {ep}: Megatron-LM names them without the ETP rank, "
            "so ranks with different slices of an expert would share a file. ETP must divide TP, or use torch_dist."
        )
    return ranks


def saving_ranks(layout: Layout, stage: int) -> list[Rank]:
    """Those that Megatron-LM saves. Any further ones repeat their slices."""
    return stage_ranks(layout, stage)[: max(layout.tp, layout.ep * (layout.etp or layout.tp))]


def optimizer_processes(layout: Layout) -> list[int]:
    """For each optimizer, how many of a stage's first processes hold different slices.

    The routed experts have one of their own if they are spread otherwise than the rest.
    """
    etp = layout.etp or layout.tp
    return [layout.tp] + [layout.ep * etp] * (layout.ep > 1 or etp != layout.tp)


def layout_of_folders(present: list[str]) -> Layout:
    matches = list(filter(None, map(RANK_FOLDER.fullmatch, present)))
    tp, pp, ep = (1 + max(int(match[axis] or 0) for match in matches) for axis in (1, 2, 3))
    return Layout(tp=tp, pp=pp, ep=ep)
