"""The pages for people, and the routes that only those pages call."""
