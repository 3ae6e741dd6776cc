"""The families that move between formats: one file each, named after its `model_type`, with a `FAMILY` in it."""
