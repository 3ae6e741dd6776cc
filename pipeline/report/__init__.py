"""A job's result, for people."""
