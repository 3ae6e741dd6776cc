"""--layers: finding a model's stacks of layers, keeping some, and making the config follow."""

from .keeping import keep_layers, parse_selection
from .stacks import stated_layer_count

__all__ = ["keep_layers", "parse_selection", "stated_layer_count"]
