"""The tensors that transformers keeps in float32 when it loads a model in 16 bits."""

import re
from collections.abc import Callable
from functools import cache

from ..families.common.registry import MODEL_TYPES, family_of
from ..model import Config
from ..tensors import DType


def kept_in_float32(config: Config, dtype: DType) -> Callable[[str], bool]:
    """A test for stored names. transformers is asked on its first use."""

    @cache
    def find_test() -> Callable[[str], object]:
        if config.get("model_type") in MODEL_TYPES and (own := family_of(config)).float32 is not None:
            pattern = "|".join(filter(None, (own.float32, own.float32_in_fp16 * (dtype == DType.F16))))
            return re.compile(pattern or "(?!)").search  # so that the job need not wait for transformers
        from .in_transformers import loaded_names  # it imports torch and transformers

        loaded = loaded_names.load(config, dtype)
        return loaded.is_float32 if loaded else loaded_names.declared_float32(config, dtype)

    return lambda name: dtype.itemsize == 2 and bool(find_test()(name))
