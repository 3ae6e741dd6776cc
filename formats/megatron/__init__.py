"""Megatron-LM load directories: `megatron` holds a torch_dist checkpoint, and `megatron-ranks` a file per rank."""

from ..base import Format
from . import dist, ranks
from .names import MEGATRON_CORE

MEGATRON = Format("megatron", MEGATRON_CORE, has_ranks=True, detect=dist.detect, read=dist.read, plan=dist.plan)
MEGATRON_RANKS = Format(
    "megatron-ranks", MEGATRON_CORE, has_ranks=True, detect=ranks.detect, read=ranks.read, plan=ranks.plan
)
FORMATS = (MEGATRON, MEGATRON_RANKS)
