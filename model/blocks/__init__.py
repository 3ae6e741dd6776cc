"""The blocks that layers are made of. Each declares its settings, and its parts with their shapes and partitions."""
