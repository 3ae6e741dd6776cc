"""Local disk."""
