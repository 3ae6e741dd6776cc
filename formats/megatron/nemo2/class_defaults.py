"""The defaults of NeMo 2.7's config classes, which each family lists as far as they describe a model.

Each class has what differs from its `parent`. `dense_layers` stands for a moe_layer_freq of that many zeros, then ones.
`make conformance` checks them.
"""

from functools import cache

import yaml

from ....families.common.frameworks import Fields
from ....families.common.registry import all_families


def of(config_class: str) -> Fields | None:
    """By its module and its name. None for a class that no family lists."""
    if (own := classes().get(config_class)) is None:
        return None
    fields = (of(own.get("parent", "")) or {}) | own
    fields.pop("parent", None)
    if dense := fields.pop("dense_layers", None):
        fields["moe_layer_freq"] = [int(layer >= dense) for layer in range(fields["num_layers"])]
    return fields


@cache
def classes() -> dict[str, Fields]:
    return dict(yaml.safe_load("".join(each.megatron.nemo2.defaults for each in all_families() if each.megatron.nemo2)))
