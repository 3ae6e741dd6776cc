"""Comparing any two checkpoints."""
