"""The formats that hold Megatron-Core's tensors: those of Megatron-LM, of Megatron-Bridge and of NeMo 2."""

from ...models import Layout
from ..base import Format
from . import bridge, dist, nemo2, ranks
from .names import MEGATRON_CORE

MEGATRON = Format("megatron", MEGATRON_CORE, True, dist.detect, dist.read, dist.plan)
MEGATRON_RANKS = Format("megatron-ranks", MEGATRON_CORE, True, ranks.detect, ranks.read, ranks.plan)
BRIDGE = Format("bridge", MEGATRON_CORE, True, bridge.detect, bridge.read, bridge.plan)
# NeMo takes every row for a token, so it gets no more padding than TP needs.
NEMO2 = Format("nemo2", MEGATRON_CORE, True, nemo2.detect, nemo2.read, nemo2.plan, Layout(vocab_multiple=1))
FORMATS = (MEGATRON, MEGATRON_RANKS, BRIDGE, NEMO2)
