"""Validation by running the source and the output in transformers."""
