"""Uptraining: distillation from the source, or the next-token loss."""
