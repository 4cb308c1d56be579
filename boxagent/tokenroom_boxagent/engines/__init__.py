"""Adapters that translate our requests to each engine's API, and its answers back."""
