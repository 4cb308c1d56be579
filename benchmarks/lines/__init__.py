"""Measures tokenroom beside nginx over shaped home lines."""
