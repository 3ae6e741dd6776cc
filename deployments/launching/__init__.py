"""Starting jobs, here or on the workers, and running them again."""
