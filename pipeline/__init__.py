"""A job and its steps, without Prefect."""
