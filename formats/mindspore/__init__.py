"""The `mindspore` format: one `.ckpt` with the tensor names of MindFormers' Llama, and its YAML config beside it."""

from .. import plain_llama
from ..base import Format
from . import fused, rotary_order
from .names import NAMING, with_crc
from .source import detect, read
from .target import plan

__all__ = ["MINDSPORE", "with_crc"]

MINDSPORE = Format(
    "mindspore",
    NAMING,
    has_ranks=False,
    detect=detect,
    read=read,
    plan=plan,
    takes=("params", "hparams", "checkpoint_name", "old_rotary_layout", "fused_order"),
    examine=lambda checkpoint, storage: rotary_order.check_order(fused.check_order(checkpoint, storage), storage),
    export=plain_llama.without_settings,
)
