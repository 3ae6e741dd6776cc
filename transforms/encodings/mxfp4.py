"""MXFP4, as GPT-OSS is published: stacked experts in 4-bit floats, with a power of two for every 32 of a row."""

import re
from dataclasses import dataclass

from ...errors import BadInputError
from ...storage import Storage
from ...tensors import DType, Stored
from ...tensors.floats import EXPONENT_KINDS
from ...tensors.operations.nibbles import Nibbles
from . import Decoded, Encoding, Tensors

BLOCKS = re.compile(r"(.*\.experts\.(gate_up|down)_proj)_blocks")
GROUP = 32


@dataclass(frozen=True)
class Mxfp4(Encoding):
    title = "MXFP4"

    def decode(self, name: str, stored: Tensors, storage: Storage) -> Decoded | None:
        if not (match := BLOCKS.fullmatch(name)):
            return None
        blocks, scales = stored[name], stored.get(scales_name := f"{match[1]}_scales")
        if blocks.dtype != DType.U8 or blocks.shape[3:] != (GROUP // 2,):
            raise BadInputError(
                f"{name} is {blocks.dtype} {[*blocks.shape]}, and MXFP4 is uint8 [experts, rows, groups, {GROUP // 2}]."
            )
        if not scales or scales.dtype not in EXPONENT_KINDS or scales.shape != blocks.shape[:3]:
            found = f"is {scales.dtype} {[*scales.shape]}" if scales else "is missing"
            raise BadInputError(f"{scales_name} {found}, but {name} calls for uint8 {[*blocks.shape[:3]]}.")
        for tensor in (blocks, scales):
            if isinstance(tensor, Stored):  # a plain row needs all of an expert, and gate and up take turns
                storage.expect_revisits(tensor.file)
        experts, rows, groups = scales.shape
        operation = Nibbles(blocks, scales, GROUP, "e2m1", match[1])
        return Decoded(match[1], operation, (experts, rows, groups * GROUP), (scales_name,), axes=(0, 2, 1))
