"""What `torch.save` writes: pickles, in a zip or one after another."""
