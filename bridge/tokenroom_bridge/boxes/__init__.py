"""What the bridge knows about boxes and their cards: which exist, how busy and how fast."""
