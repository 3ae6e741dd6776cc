"""`inspect` and `diff`, which write nothing."""
