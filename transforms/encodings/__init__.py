"""Quantised layouts."""
