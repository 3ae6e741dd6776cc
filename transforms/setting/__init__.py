"""`--set`: other values for fields of the config."""
