"""The command line: flags in, text out, and no logic of its own."""
