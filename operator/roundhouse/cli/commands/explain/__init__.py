"""`roundhouse explain`, which shows the outcome of each setting of an endpoint."""
