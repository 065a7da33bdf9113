"""`roundhouse plan`."""
