"""Talks to the Kubernetes API server: the client, the informer, exec and port-forward."""
