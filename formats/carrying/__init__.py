"""Settles which side files a job carries, once the model is known."""
