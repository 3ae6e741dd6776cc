"""The default validation: the output reads back as what was meant, bit for bit."""
