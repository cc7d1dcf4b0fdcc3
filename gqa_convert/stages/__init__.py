"""The stages that turn one checkpoint into the next: pool, layerwise fit and distil."""
