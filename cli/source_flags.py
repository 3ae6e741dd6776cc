"""The flags that say of a checkpoint what it does not say itself."""

from dataclasses import dataclass
from typing import Literal

from cyclopts import Parameter


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    """What a checkpoint does not say about itself.

    Parameters
    ----------
    config
        The model's config.json, params.json or hparams.yaml, for a checkpoint that lacks one.
    base
        The model that a training run or an adapter started from.
    model_type
        The model's family, for a checkpoint that does not name it.
    checkpoint_name
        Which checkpoint to read, where a folder holds several.
    megatron_legacy
        The checkpoint has Megatron's legacy order of Q, K and V.
    old_rotary_layout
        The MindSpore checkpoint has wq and wk in the old order.
    fused_order
        The row order of the MindSpore checkpoint's fused matrices: stacked up to MindFormers 1.3.
    """

    config: str | None = None
    base: str | None = None
    model_type: str | None = None
    checkpoint_name: str | None = None
    megatron_legacy: bool = False
    old_rotary_layout: bool = False
    fused_order: Literal["interleaved", "stacked"] | None = None


NO_FLAGS = SourceFlags()
