"""Names: what each model type calls its attention, and how it becomes an `Attention`."""
