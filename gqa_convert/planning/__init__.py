"""From options to a `Plan`: resolves defaults and refuses bad input before any weight is read."""
