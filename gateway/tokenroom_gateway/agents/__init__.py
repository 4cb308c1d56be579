"""Agents: model names for which the gateway adds a system prompt and runs a tool loop."""
