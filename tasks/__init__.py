"""The pipeline's steps as Prefect tasks. They add only retries and states."""
