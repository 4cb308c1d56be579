"""Measures what a forwarder costs, and how fast a member is removed."""
