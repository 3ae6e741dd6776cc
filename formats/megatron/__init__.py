"""The formats that hold Megatron-Core's tensors: those of Megatron-LM, of Megatron-Bridge and of NeMo 2."""

from functools import partial

from ...model import Layout
from ..base import Format
from ..tokenizers.tokenizer_swap import with_trained_rows
from . import bridge, dist, nemo2, ranks
from .names import MEGATRON_CORE
from .settings import crossing

_format = partial(
    Format,
    naming=MEGATRON_CORE,
    has_ranks=True,
    examine=with_trained_rows,
    adopt=lambda checkpoint, _storage: crossing.entering(checkpoint),
    export=crossing.leaving,
)
MEGATRON = _format("megatron", detect=dist.detect, read=dist.read, plan=dist.plan)
MEGATRON_RANKS = _format("megatron-ranks", detect=ranks.detect, read=ranks.read, plan=ranks.plan)
BRIDGE = _format("bridge", detect=bridge.detect, read=bridge.read, plan=bridge.plan)
# NeMo takes every row for a token, so it gets no more padding than TP needs.
NEMO2 = _format("nemo2", detect=nemo2.detect, read=nemo2.read, plan=nemo2.plan, default_layout=Layout(vocab_multiple=1))
FORMATS = (MEGATRON, MEGATRON_RANKS, BRIDGE, NEMO2)
