"""What Megatron-LM needs beside the weights to resume a run: the state of its distributed Adam, and its counters."""
