"""What transformers makes of a config. It is slow to import, so this module is imported only where it is needed."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.models.auto import modeling_auto

from ...containers.torch.torch_save import TORCH_DTYPES
from ...errors import BadInputError, UnknownShapesError
from ...model.architecture import Config
from ...tensors import DType, Tensor, Zeros
from ...tensors.operations.generated import given

CLASSES_WITH_HEADS_FIRST: tuple[Any, ...] = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def model_class(config: Config) -> Any:
    """The class in transformers that the config names, or else its type's language model. None if there is none."""
    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        return None
    stated = next(iter(config.get("architectures") or ()), None)
    if stated and (found := getattr(transformers, stated, None)):
        return found
    if stated and config.get("auto_map"):
        return None
    decoder: list[Any] = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES] if config.get("is_decoder") else []
    name = next((names[model_type] for names in (*decoder, *CLASSES_WITH_HEADS_FIRST) if model_type in names), "")
    return getattr(transformers, name if isinstance(name, str) else name[0], None)


def class_for_task(config: Config, task: str) -> str | None:
    """The name of the class that `AutoModelFor<task>` builds."""
    words = "_".join(re.findall("[A-Z][a-z]+", task)).upper()
    name = getattr(modeling_auto, f"MODEL_FOR_{words}_MAPPING_NAMES", {}).get(str(config.get("model_type")))
    return name if isinstance(name, str | None) else str(name[0])


def spelled_out(config: Config) -> Config:
    """The config with every default and every derived list written out."""
    with _blaming(config):
        result: Config = _load(config).to_dict()
    return result


def blank_tensors(model_class: Any, config: Config, dtype: DType) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` would write. The model is built on the meta device, so it takes no memory."""
    with _blaming(config):
        with torch.device("meta"):
            model = model_class(_load(config, model_class))
        model.tie_weights()
        _restore_tables(model)
        saved = remove_tied_weights_from_state_dict(model.state_dict(), model)
        for name in model._keys_to_ignore_on_save or ():
            saved.pop(name, None)
        saved = revert_weight_conversion(model, saved)
    return {name: _blank(tensor, dtype) for name, tensor in saved.items()}


def _load(config: Config, model_class: Any = None) -> Any:
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    loaded = kind.from_dict(kind._decode_special_floats(copy.deepcopy(config)))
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
        model._init_weights(module)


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
