"""What a model is, apart from any family or file: blocks, roles, the rules that name them, and checkpoints."""

from .checkpoint import Checkpoint, Config, Copy, Dropped, Layout, Padding
from .facts import Facts
from .naming import ROLES, Naming
from .rules import Rule
from .structure import EMBEDDING, HEAD, Component, Model, Role

__all__ = [
    "EMBEDDING",
    "HEAD",
    "ROLES",
    "Checkpoint",
    "Component",
    "Config",
    "Copy",
    "Dropped",
    "Facts",
    "Layout",
    "Model",
    "Naming",
    "Padding",
    "Role",
    "Rule",
]
