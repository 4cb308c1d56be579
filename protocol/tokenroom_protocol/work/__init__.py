"""The kinds of work that a card can do. Each has a module with its request and its result."""
