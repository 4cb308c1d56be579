"""Decides which models of the library are loaded where, and has the boxes do it."""
