"""What transformers makes of a config. All modules but `internals` import torch and transformers at once."""
