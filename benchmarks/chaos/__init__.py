"""Disturbs a cluster of real processes under load, and checks every answer."""
