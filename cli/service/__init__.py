"""The commands that run ckptflow as a service."""
