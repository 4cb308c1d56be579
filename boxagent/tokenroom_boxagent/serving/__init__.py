"""Runs one request on one of the box's cards. Each kind of work has a module of its name."""
