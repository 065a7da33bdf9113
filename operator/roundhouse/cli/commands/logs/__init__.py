"""`roundhouse logs`."""
