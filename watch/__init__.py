"""Finding new releases, without Prefect."""
