"""What transformers makes of a config. It is slow to import, so this module is imported only where it is needed."""

import copy
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers

from ...containers.torch.torch_save import TORCH_DTYPES
from ...errors import BadInputError, UnknownShapesError
from ...families.common.registry import for_transformers
from ...model import Config
from ...tensors import DType, Tensor, Zeros
from ...tensors.operations.generated import given
from . import internals

TASKS_WITH_HEADS_FIRST = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "",
)


def model_class(config: Config) -> Any:
    """The class in transformers that the config names, or else its type's language model. None if there is none."""
    config = for_transformers(config)
    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        return None
    stated = next(iter(config.get("architectures") or ()), None)
    if stated and (found := getattr(transformers, stated, None)):
        return found
    if stated and config.get("auto_map"):
        return None
    return auto_class(model_type, [*["CAUSAL_LM"] * bool(config.get("is_decoder")), *TASKS_WITH_HEADS_FIRST])


def class_for_task(config: Config, task: str) -> str | None:
    """The name of the class that `AutoModelFor<task>` builds."""
    found = auto_class(str(config.get("model_type")), ["_".join(re.findall("[A-Z][a-z]+", task)).upper()])
    return str(found.__name__) if found else None


def auto_class(model_type: str, tasks: Iterable[str]) -> Any:
    """For the first of the tasks that the type has a class for. The empty task stands for the bare model."""
    for task in tasks:
        with suppress(KeyError, ValueError):  # it lists a few classes that it does not have
            mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING", {})
            found = mapping[transformers.CONFIG_MAPPING[model_type]]
            return found[0] if isinstance(found, tuple | list) else found
    return None


def spelled_out(config: Config) -> Config:
    """The config with every default and every derived list written out."""
    with _blaming(config):
        result: Config = load_config(config).to_dict()
    return result


def fields_at(config: Config, path: Iterable[str]) -> tuple[Config, dict[str, str]]:
    """All fields of a part of the config, and its other names for some. Empty for a type that transformers lacks."""
    if str(for_transformers(config).get("model_type")) not in transformers.CONFIG_MAPPING:
        return {}, {}
    with _blaming(config):
        part = load_config(config)
        for name in path:
            part = part.get(name, {}) if isinstance(part, dict) else getattr(part, name, {})
        return (part, {}) if isinstance(part, dict) else (part.to_dict(), dict(part.attribute_map))


def blank_tensors(model_class: Any, config: Config, dtype: DType) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` would write. The model is built on the meta device, so it takes no memory."""
    with _blaming(config):
        with torch.device("meta"):
            model = model_class(load_config(config, model_class))
        model.tie_weights()
        _restore_tables(model)
        saved = internals.saved_tensors(model)
    return {name: _blank(tensor, dtype) for name, tensor in saved.items()}


def rope_sections(config: Config) -> list[tuple[list[int], int]]:
    """The language model's `mrope_section`, with the number of pairs that its rope turns. Each kind of layer's."""
    with _blaming(config):
        return next(filter(None, map(internals.rope_sections, _modules(config))), [])


def counts_positions_from_padding(config: Config) -> bool:
    with _blaming(config):
        return any(map(internals.counts_positions_from_padding, _modules(config)))


def _modules(config: Config) -> list[Any]:
    if not (found := model_class(config)):
        return []
    with torch.device("meta"):
        return [*found(load_config(config, found)).modules()]


def load_config(config: Config, model_class: Any = None) -> Any:
    config = for_transformers(config)
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    loaded = internals.config_from(kind, copy.deepcopy(config))
    if model_class and model_class.config_class is not kind and model_class.config_class in kind.sub_configs.values():
        return loaded.get_text_config()
    return loaded


def _restore_tables(model: Any) -> None:
    """Buffers of integers hold positions and sizes, which the model's own initialisation gives."""
    for module in model.modules():
        own = dict(module.named_buffers(recurse=False))
        if all(item.is_floating_point() or name in module._non_persistent_buffers_set for name, item in own.items()):
            continue
        for name, item in own.items():
            module._buffers[name] = torch.zeros(item.shape, dtype=item.dtype)
        internals.initialise(model, module)


def _blank(tensor: torch.Tensor, dtype: DType) -> Tensor:
    shape = tuple(tensor.shape)
    if tensor.is_floating_point():
        return Zeros(dtype, shape)
    own = TORCH_DTYPES[str(tensor.dtype)]
    return Zeros(own, shape) if tensor.is_meta or not tensor.any() else given(tensor.numpy().tobytes(), own, shape)


@contextmanager
def _blaming(config: Config) -> Iterator[None]:
    """A config can make the library fail in any way at all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        kind = UnknownShapesError if isinstance(error, ImportError) else BadInputError  # a tower may need timm
        raise kind(
            f"transformers {transformers.__version__} cannot build a {config.get('model_type')} model "
            f"from this config: {type(error).__name__}: {cause}"
        ) from None
