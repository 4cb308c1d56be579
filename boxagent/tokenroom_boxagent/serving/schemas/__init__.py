"""Reads JSON Schemas, rewrites them for an engine's grammar, and checks answers against them."""
