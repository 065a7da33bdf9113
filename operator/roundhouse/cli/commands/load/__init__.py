"""`roundhouse load` and `roundhouse unload`."""
