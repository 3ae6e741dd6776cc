"""NeMo's tokenizers, and the rows that follow from them."""
