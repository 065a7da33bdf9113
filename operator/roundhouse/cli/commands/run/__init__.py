"""`roundhouse run`."""
