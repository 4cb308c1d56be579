"""Benchmarks and stress tests. Run one from a checkout with `python -m benchmarks.NAME`."""
