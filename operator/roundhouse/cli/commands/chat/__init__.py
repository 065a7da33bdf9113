"""`roundhouse chat`."""
