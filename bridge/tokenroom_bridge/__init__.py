"""The bridge: sends each request to a card, and to another one if that card fails."""
