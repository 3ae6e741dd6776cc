"""The `mindspore` format: one `.ckpt` with the tensor names of MindFormers' Llama, and its YAML config beside it."""

from .. import plain_llama
from ..base import Reader, Writer
from . import fused, rotary_order
from .names import NAMING
from .source import detect, read
from .target import plan

READER = Reader(
    "mindspore",
    "MindFormers",
    NAMING,
    detect,
    read,
    takes=("params", "hparams", "checkpoint_name", "old_rotary_layout", "fused_order"),
    examine=lambda checkpoint, storage: rotary_order.check_order(fused.check_order(checkpoint, storage), storage),
    export=plain_llama.without_settings,
)
WRITER = Writer(READER, plan, takes=("crc",))
