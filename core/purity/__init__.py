"""What a call reads and changes in Python, and guards on it."""
