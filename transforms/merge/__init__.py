"""Merging a LoRA adapter."""
