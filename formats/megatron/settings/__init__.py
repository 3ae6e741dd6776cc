"""What a Megatron checkpoint says of its model, in each dialect."""
