"""Finds, verifies, fetches and shares the weights of the library's models."""
