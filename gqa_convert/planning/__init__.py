"""From options to a `Plan`. Every default and every refusal comes before any weight is read."""
