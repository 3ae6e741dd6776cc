"""What transformers makes of stored tensors when it loads them. Importing this imports torch and transformers."""

import json
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
import transformers

from ...model import Config
from ...model.config_parts import model_types
from ...tensors import DType
from ...tensors.expressions import Shape
from . import empty_model, internals


class Loaded:
    """A model on the meta device. `shapes` and `tied` are by names in memory."""

    def __init__(self, model: Any, dtype: DType) -> None:
        self._rename, self._state = internals.renamer(model), model.state_dict()
        self._is_declared = internals.declared_float32([model], in_float16=dtype == DType.F16)
        self.prefix: str = model.base_model_prefix
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in self._state.items()}
        self.model, self.tied, self.unsaved = model, internals.tied_names(model), internals.unsaved_names(model)

    def name_of(self, stored: str) -> str | None:
        """The tensor in memory that a stored one goes into. None if loading passes it over."""
        return self._destination(stored)[0]

    def stored_names(self, names: Iterable[str]) -> dict[str, str]:
        """By name in memory, the tensors that loading only renames. Not those that it splits, joins or permutes."""
        found = {name: self._destination(name) for name in names}
        return {new: name for name, (new, is_converted) in found.items() if new and not is_converted}

    def is_float32(self, stored: str) -> bool:
        """A class may declare it, or just build the tensor so."""
        name = self.name_of(stored)
        return name is not None and (self._is_declared(name) or self._state[name].dtype == torch.float32)

    def _destination(self, stored: str) -> tuple[str | None, bool]:
        name, is_converted = self._rename(stored)
        if name in self._state:
            return name, is_converted
        return stored if stored in self._state else None, False


def load(config: Config, dtype: DType = DType.F32) -> Loaded | None:
    """None if transformers has no class for the config, or cannot build it."""
    return _load(json.dumps(config), dtype)


def declared_float32(config: Config, dtype: DType) -> Callable[[str], bool]:
    """For a model that cannot be built: what the classes of its name and of its parts' types declare."""
    classes = [empty_model.model_class({"model_type": model_type}) for model_type in model_types(config)]
    classes += [getattr(transformers, name, None) for name in config.get("architectures") or ()]
    return internals.declared_float32(classes, in_float16=dtype == DType.F16)


@lru_cache(maxsize=4)
def _load(text: str, dtype: DType) -> Loaded | None:
    config = json.loads(text)
    if not (model_class := empty_model.model_class(config)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            settings = empty_model.load_config(config, model_class)
            model = internals.build(model_class, settings, getattr(torch, dtype.torch_name))
    except Exception:  # a config can make the library fail in any way at all, and then it knows no names
        return None
    return Loaded(model, dtype)
