"""What a model is, apart from any file: checkpoints, families, namings and the edits made to them."""

from .architecture import Architecture, Config, RopeScaling
from .checkpoint import Checkpoint, Copy, Dropped, Layout, Padding
from .naming import Naming, Rule, rename

__all__ = [
    "Architecture",
    "Checkpoint",
    "Config",
    "Copy",
    "Dropped",
    "Layout",
    "Naming",
    "Padding",
    "RopeScaling",
    "Rule",
    "rename",
]
