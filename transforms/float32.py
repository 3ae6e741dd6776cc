"""The tensors that transformers keeps in float32 when it loads a model in 16 bits."""

import re
from collections.abc import Callable
from functools import cache

from ..model.architecture import Config
from ..model.declarations import FAMILIES
from ..tensors import DType

# The known families need not wait for transformers to be imported. Their tensors may have any format's names.
KEPT_BY_FAMILY = {"deepseek_v3": re.compile(r"\.(gate|router)\.weight$|e_score_correction_bias|expert_bias")}


def kept_in_float32(config: Config, dtype: DType) -> Callable[[str], bool]:
    """A test for stored names. transformers is asked on its first use."""

    @cache
    def find_test() -> Callable[[str], object]:
        if (model_type := str(config.get("model_type"))) in FAMILIES:
            return KEPT_BY_FAMILY[model_type].search if model_type in KEPT_BY_FAMILY else lambda _name: False
        from .in_transformers import loaded_names  # it imports torch and transformers

        loaded = loaded_names.load(config, dtype)
        return loaded.is_float32 if loaded else loaded_names.declared_float32(config, dtype)

    return lambda name: dtype.itemsize == 2 and bool(find_test()(name))
