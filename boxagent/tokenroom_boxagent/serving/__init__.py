"""What a card does with each kind of request."""
