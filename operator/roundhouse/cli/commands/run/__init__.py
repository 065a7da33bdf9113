"""`roundhouse run`: `spec` decides what endpoint to create, and `start` creates it and waits."""
