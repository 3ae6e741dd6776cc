"""What families are made from, and how the rest of ckptflow finds and uses them."""
