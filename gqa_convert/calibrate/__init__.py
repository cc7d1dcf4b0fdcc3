"""Feeds the `fit` method with activations, one block at a time."""
