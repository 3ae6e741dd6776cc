"""Element types, with the names that safetensors, torch and NumPy give them."""

from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    """Members are named as in safetensors, and listed in the order that its writer sorts by (last first)."""

    BOOL = ("bool", 1)
    U8 = ("uint8", 1)
    I8 = ("int8", 1)
    F8_E5M2 = ("float8_e5m2", 1)
    F8_E4M3 = ("float8_e4m3fn", 1)
    F8_E8M0 = ("float8_e8m0fnu", 1)
    F8_E4M3FNUZ = ("float8_e4m3fnuz", 1)
    F8_E5M2FNUZ = ("float8_e5m2fnuz", 1)
    I16 = ("int16", 2)
    U16 = ("uint16", 2)
    F16 = ("float16", 2)
    BF16 = ("bfloat16", 2)
    I32 = ("int32", 4)
    U32 = ("uint32", 4)
    F32 = ("float32", 4)
    C64 = ("complex64", 8)
    F64 = ("float64", 8)
    I64 = ("int64", 8)
    U64 = ("uint64", 8)

    def __init__(self, torch_name: str, itemsize: int) -> None:
        self.torch_name = torch_name
        self.itemsize = itemsize
        self.bits: np.dtype[Any] = np.dtype(f"<u{itemsize}")  # values are moved and compared as these

    def __str__(self) -> str:
        return self.torch_name

    @property
    def numpy(self) -> np.dtype[Any]:
        """For arithmetic only: ml_dtypes takes a second to import, and moving bytes does not need it."""
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.torch_name, self.torch_name))

    @property
    def is_plain_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("F8")
