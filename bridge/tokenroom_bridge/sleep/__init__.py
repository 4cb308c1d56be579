"""Knows which boxes sleep, and has them woken for requests."""
