"""Tar archives, plain and gzipped."""
