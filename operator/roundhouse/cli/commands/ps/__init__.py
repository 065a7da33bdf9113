"""`roundhouse ps`, which lists the state of each endpoint as the gateway sees it."""
