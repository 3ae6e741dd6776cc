"""The files around the weights: which of them travel, and what is wrong with them."""
