"""What transformers calls stored tensors once they are loaded. Importing this imports torch and transformers."""

import warnings
from collections.abc import Iterable

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from . import built
from .architecture import Config


def stored_names(config: Config, names: Iterable[str]) -> dict[str, str]:
    """By name in memory, the tensors that loading only renames. Not those that it splits, joins or permutes."""
    if not (model_class := built.model_class(config)):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model = model_class(built._load(config, model_class))
    except Exception:  # a config can make the library fail in any way at all, and then it knows no names
        return {}
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    loaded = {name: rename_source_key(name, renamings, converters, model.base_model_prefix, state) for name in names}
    return {new: name for name, (new, converter) in loaded.items() if not converter and new in state}
