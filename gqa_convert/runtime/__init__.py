"""Runs a `Checkpoint` through transformers' own modules: block by block, or whole."""
