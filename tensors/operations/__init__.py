"""Tensors whose values are worked out."""
