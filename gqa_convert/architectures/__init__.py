"""What each model type calls its tensors, and how they map to and from `Attention`."""
