"""The Mamba-2 mixer."""

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Facts, Rule
from ....model.blocks.mamba2 import Mamba2
from ....model.rules import fused, modules, plain, under
from . import CoreBlock, Table, own_flags, read_same, write_same

SAME: Table = {
    "mamba_num_heads": ("mamba_num_heads", int),
    "mamba_head_dim": ("mamba_head_dim", int),
    "n_groups": ("mamba_num_groups", int),
    "ssm_state_size": ("mamba_state_dim", int),
}
PROJECTED, CONVOLVED = ("z", "x", "B", "C", "dt"), ("conv_x", "conv_B", "conv_C")
RULES = [
    *plain("mamba", norm="in_proj.layer_norm_{parameter}", A_log="A_log", D="D", dt_bias="dt_bias"),
    fused("mamba", "in_proj", *PROJECTED),
    Rule("mamba", "conv1d_{parameter}", CONVOLVED),
    fused("mamba", "conv1d", *CONVOLVED),
    *modules("mamba", output_norm="norm", output="out_proj"),
]
ON_DISK = [
    *plain("mamba", "in_proj.weight.", **{part: part for part in PROJECTED}),
    *plain("mamba", "conv1d.{parameter}.", **{part: part[-1] for part in CONVOLVED}),
]


def _write(facts: Facts) -> Fields:
    if facts.conv_kernel != Mamba2.conv_kernel:
        raise BadInputError(f"The config's conv_kernel is {facts.conv_kernel}, and Megatron's Mamba has only 4.")
    return write_same(facts, SAME) if facts.mamba_num_heads else {}


ENTRIES = [
    CoreBlock(
        Mamba2,
        under("mixer.", RULES),
        under("mixer.", ON_DISK),
        letter="M",
        same=SAME,
        flags=own_flags(*(name for name, _ in SAME.values())),
        write=_write,
        read=lambda fields, facts: read_same(fields, SAME) if Mamba2.slot in (facts.get("layer_blocks") or ()) else {},
    )
]
