"""Prefect flows, which put the tasks in order."""
