"""Clients for the cluster and the gateway, which the commands share."""
