"""Validation by loading the output in the framework that owns its format."""
