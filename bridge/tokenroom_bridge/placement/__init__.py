"""Decides which waiting job runs on which card."""
