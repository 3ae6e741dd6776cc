"""The formats that hold Megatron-Core's tensors: those of Megatron-LM, of Megatron-Bridge and of NeMo 2."""

from types import ModuleType
from typing import Any

from ...model import Checkpoint, Layout, Naming
from ...storage import Storage
from ..base import MEGATRON_CORE, Reader, Writer
from ..tokenizers.tokenizer_swap import with_trained_rows
from . import as_stored, bridge, core, dist, nemo2, prediction, ranks
from .names import IN_MEMORY, TORCH_DIST
from .settings import crossing
from .target import check_padding


def _writer(name: str, module: ModuleType, naming: Naming = TORCH_DIST, **more: Any) -> Writer:
    def adopt(checkpoint: Checkpoint[Any], storage: Storage, source: Reader) -> Checkpoint[Any]:
        return prediction.held(crossing.entering(checkpoint, storage, source), has_room=module is not nemo2)

    reader = Reader(
        name, MEGATRON_CORE, naming, module.detect, module.read, examine=with_trained_rows, export=crossing.leaving
    )
    takes = (*core.LAYOUT_FIELDS, *["optimizer"] * (module in (dist, ranks)))
    return Writer(reader, module.plan, takes=takes, adopt=adopt, check=check_padding, **more)


WRITERS = (
    _writer("megatron", dist, as_stored=as_stored.MEGATRON),
    _writer("megatron-ranks", ranks, IN_MEMORY),
    _writer("bridge", bridge, as_stored=as_stored.BRIDGE),
    # NeMo takes every row for a token, so it gets no more padding than TP needs.
    _writer("nemo2", nemo2, default_layout=Layout(vocab_multiple=1), may_have=".nemo"),
)
