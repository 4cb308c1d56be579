"""Gives every engine's output one shape."""
