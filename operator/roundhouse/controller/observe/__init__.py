"""Reads the cluster and the gateways for the reconcilers."""
