"""`roundhouse plan`, the command line of the `sizing` package."""
