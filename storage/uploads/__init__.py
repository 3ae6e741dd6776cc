"""Uploads that read their bytes from any storage."""
