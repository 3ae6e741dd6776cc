"""Multi-token prediction layers, as configs count them and as checkpoints name them. transformers runs none."""

import re

from .config_parts import Config, language_parts

COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")
MODULE = re.compile(r"(^|\.)mtp(_[a-z]+)?\.")  # those that are kept apart from the other layers
TENSOR = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")  # what shows one that is numbered after the others
BY_DEFAULT = (
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
)  # their loaders take 1 for none
RULE = "multi-token prediction layer"


def stated_count(config: Config) -> int:
    stated = (part.fields.get(name) for part in language_parts(config) for name in COUNTS)
    return max((count for count in stated if type(count) is int), default=int(config.get("model_type") in BY_DEFAULT))


def uncounted(config: Config) -> Config:
    """For a checkpoint without them, so that no loader looks for their weights."""
    zeros = {name: 0 for name in COUNTS if config.get(name)}
    if config.get("model_type") in BY_DEFAULT and not config.keys() & COUNTS:
        zeros[COUNTS[0]] = 0
    return {name: uncounted(value) if isinstance(value, dict) else value for name, value in (config | zeros).items()}
