"""The dense feed-forward block."""

from ....model.blocks.mlp import MLP
from ....model.rules import fused, modules, plain
from . import CoreBlock, Table, own_flags, read_same

SAME: Table = {"swiglu_limit": ("activation_func_clamp_value", float), "swiglu_offset": ("glu_linear_offset", float)}
ENTRIES = [
    CoreBlock(
        MLP,
        [
            *plain("mlp", norm="mlp.linear_fc1.layer_norm_{parameter}"),
            *modules(
                "mlp", norm="pre_mlp_layernorm", down="mlp.linear_fc2", output_norm="mlp.linear_fc2.post_layernorm"
            ),
            fused("mlp", "mlp.linear_fc1", "gate", "up"),
        ],
        letter="-",
        same=SAME,
        flags=own_flags(*(name for name, _ in SAME.values())),
        write=lambda facts: {name: facts[fact] for fact, (name, _) in SAME.items() if facts[fact]},
        read=lambda fields, _: {"swiglu_limit": None, "swiglu_offset": 0.0} | read_same(fields, SAME),
    )
]
