"""Multi-token prediction layers, as configs count them and as checkpoints name them. transformers runs none."""

import re
from collections.abc import Collection

from .config_parts import Config, language_parts

COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")
LISTS = ("mtp_layer_types", "mtp_mlp_layer_types", "mtp_sliding_windows")  # with an entry for each
MODULE = re.compile(r"(^|\.)mtp(_[a-z]+)*\.")  # those that are kept apart from the other layers
TENSOR = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")  # what shows one that is numbered after the others
NUMBERED = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.")
BY_DEFAULT = (
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
)  # their loaders take 1 for none
RULE = "multi-token prediction layer"
COPY_RULE = "prediction layer's copy of the embedding or the head"


def stated_count(config: Config) -> int:
    stated = (part.fields.get(name) for part in language_parts(config) for name in COUNTS)
    return max((count for count in stated if type(count) is int), default=int(config.get("model_type") in BY_DEFAULT))


def counted(config: Config, count: int) -> Config:
    """For a checkpoint with only so many, so that no loader looks for the weights of more."""
    counts: Config = {name: count for name in COUNTS if type(config.get(name)) is int and config[name] > count}
    if config.get("model_type") in BY_DEFAULT and not config.keys() & COUNTS:
        counts[COUNTS[0]] = count
    counts |= {name: config[name][:count] or None for name in LISTS if isinstance(config.get(name), list)}
    return {name: counted(own, count) if isinstance(own, dict) else own for name, own in (config | counts).items()}


def tensors_among(names: Collection[str], layers: int, config: Config) -> list[str]:
    """Those of prediction layers, in a model of so many other `layers`."""
    late = {name: int(match[1]) for name in names if (match := NUMBERED.match(name)) and int(match[1]) >= layers}
    own = {*range(layers, layers + stated_count(config)), *(late[name] for name in late if TENSOR.search(name))}
    return [name for name in names if late.get(name) in own or ("mtp" in name and MODULE.search(name))]
