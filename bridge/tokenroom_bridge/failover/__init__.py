"""Keeps jobs alive when a card, a box or the active bridge fails."""
