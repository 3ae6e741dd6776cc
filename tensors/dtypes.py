"""Element types, with the names that safetensors, torch and NumPy give them."""

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np


class DType(Enum):
    """Members are named as in safetensors, and listed in the order that its writer sorts by (last first)."""

    BOOL = ("bool", np.bool_)
    U8 = ("uint8", np.uint8)
    I8 = ("int8", np.int8)
    F8_E5M2 = ("float8_e5m2", ml_dtypes.float8_e5m2)
    F8_E4M3 = ("float8_e4m3fn", ml_dtypes.float8_e4m3fn)
    F8_E8M0 = ("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu)
    F8_E4M3FNUZ = ("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz)
    F8_E5M2FNUZ = ("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz)
    I16 = ("int16", np.int16)
    U16 = ("uint16", np.uint16)
    F16 = ("float16", np.float16)
    BF16 = ("bfloat16", ml_dtypes.bfloat16)
    I32 = ("int32", np.int32)
    U32 = ("uint32", np.uint32)
    F32 = ("float32", np.float32)
    C64 = ("complex64", np.complex64)
    F64 = ("float64", np.float64)
    I64 = ("int64", np.int64)
    U64 = ("uint64", np.uint64)

    def __init__(self, torch_name: str, scalar: Any) -> None:
        self.torch_name = torch_name
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.itemsize: int = self.numpy.itemsize
        self.bits: np.dtype[Any] = np.dtype(f"<u{self.itemsize}")  # values are moved and compared as these

    def __str__(self) -> str:
        return self.torch_name

    @property
    def is_plain_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("F8")
