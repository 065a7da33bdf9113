"""`roundhouse keys`."""
