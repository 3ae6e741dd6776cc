"""Distributed checkpoints: those of PyTorch, and zarr."""
