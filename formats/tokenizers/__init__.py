"""The tokenizer among the side files."""
