"""Reads and writes checkpoints: sources, shards, manifests and the work folder."""
