"""The LoRA adapter among the tensors of a run."""

import re

from ...containers import json_text
from ...errors import BadInputError
from ...model import Checkpoint, Config
from ...model.wrappers import BASE_LAYER, LORA_PART, OUTER, PEFT, Tensors, renamed, without_prefixes
from ...storage import Folder
from ...transforms.merge.adapter import SAVED_COPY, WRAPPER, Adapter, bare_names, sort_tensors
from ...transforms.merge.adapter_config import read_config
from .. import peft
from ..base import SourceOptions
from . import surroundings

VERL_SETTINGS = "lora_train_meta.json"
SETTINGS = (peft.CONFIG, f"lora_adapter/{peft.CONFIG}", VERL_SETTINGS)
TRAINED_COPY = re.compile(rf"{re.escape(SAVED_COPY)}|\.trainable_tokens_delta")

base_of = peft.base_of


def apart(tensors: Tensors, where: object) -> tuple[Tensors, Tensors]:
    """The base's tensors under their own names, and the adapter's. A run may have saved only the second."""
    adapted = {name[: part.start()] for name in tensors if ".lora_" in name and (part := LORA_PART.search(name))}
    if not adapted or not any(PEFT in name or BASE_LAYER in name for name in tensors):
        return tensors, {}
    holder = next((name.partition(PEFT)[0] for name in tensors if PEFT in name), "")
    wrapped = {name.rpartition(BASE_LAYER)[0] for name in tensors if BASE_LAYER in name and not name.endswith(".bias")}
    is_whole = all(module in wrapped or f"{module}.base_layer" in wrapped for module in adapted)
    tensors = without_prefixes(tensors, (holder,)) if holder else tensors
    if not is_whole:
        return {}, tensors
    own = {name: tensor for name, tensor in tensors.items() if LORA_PART.search(name) or TRAINED_COPY.search(name)}
    base = {name: tensor for name, tensor in tensors.items() if name not in own}
    return without_prefixes(renamed(base, lambda name: WRAPPER.sub("", name), where), (PEFT, *OUTER)), own


def settings(folder: Folder, options: SourceOptions) -> Config:
    """Those of adapter_config.json. The tensors do not show the scale."""
    if given := options.own.get("adapter_config"):
        return dict(given)
    for place in surroundings.places(folder):
        if file := next(filter(None, map(place.find, SETTINGS)), None):
            kind = {"peft_type": "LORA"} if file.location.endswith(VERL_SETTINGS) else {}
            return kind | json_text.read(folder.storage, file)
    raise BadInputError(
        f"{folder} is of a LoRA run, and no {peft.CONFIG} beside it states its lora_alpha. "
        "Save the run's LoraConfig with save_pretrained, and give that file with --config."
    )


def adapter(folder: Folder, fields: Config, tensors: Tensors, found: Checkpoint) -> Adapter:
    where = f"The {peft.CONFIG} for {folder}"
    if not found.tensors:
        config = read_config(fields, where)
        parts = sort_tensors(bare_names(tensors, folder), config)
        return Adapter(folder, config, tensors, *parts, found.config or None, {}, base_of(fields, folder), found)
    # The run has saved the base as training changed it, and with its trained biases.
    config = read_config(fields | {"init_lora_weights": True, "bias": "none"}, where)
    parts = sort_tensors(bare_names(tensors, folder), config)
    return Adapter(folder, config, tensors, *parts, None, {})
