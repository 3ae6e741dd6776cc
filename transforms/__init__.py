"""What a job does to a checkpoint between reading and writing. Each step rewrites lazy tensors."""
