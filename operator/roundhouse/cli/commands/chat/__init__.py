"""`roundhouse chat`, which `roundhouse run` also goes on to."""
