"""Prefect servers as child processes, and what guards them."""
