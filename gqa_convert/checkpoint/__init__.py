"""Bytes: sources, shards, the writer, the work folder and the files beside the weights."""
