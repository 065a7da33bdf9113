"""`roundhouse load` and `roundhouse unload`, which wake a model or put it to sleep."""
