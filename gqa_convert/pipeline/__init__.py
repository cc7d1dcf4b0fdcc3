"""Composes the steps into the commands that write models."""
