"""Writing, validating and publishing what was planned."""
