"""The relay: it admits peers to rooms by their token, and passes frames between them."""
