"""The commands: each runs a plan, or measures a model, and returns its result."""
