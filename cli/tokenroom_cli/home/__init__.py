"""The files that a relay keeps in the home folder: its room and its certificate."""
