"""Tracks the box's cards: which model each holds, its state, its load and its health."""
