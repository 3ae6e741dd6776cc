"""What transformers makes of a config. These modules import torch and transformers."""
