"""Stores the signed library, and loads its models on the cards without a pin."""
