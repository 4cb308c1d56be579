"""Monitoring tells a gateway's operator of usage, savings, metrics and problems."""
