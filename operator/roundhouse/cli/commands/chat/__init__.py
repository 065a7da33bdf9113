"""`roundhouse chat`, which talks with a model. `roundhouse run` ends in the same chat."""
