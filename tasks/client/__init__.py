"""All that talks to Prefect's API."""
