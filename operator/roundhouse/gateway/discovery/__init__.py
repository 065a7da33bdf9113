"""Finds endpoints, their replicas and the API keys, in Kubernetes or in a routes file."""
