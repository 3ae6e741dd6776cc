"""Work pools, deployments, schedules and the local stack."""
