"""Reads the cluster and the gateways for the reconcilers. `Observer` holds the parts together."""
