"""Keeping some layers or experts."""
