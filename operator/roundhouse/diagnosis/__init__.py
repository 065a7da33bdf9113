"""Explains a pod's state: how far its start has come, or why it fails and how to fix that. Pure."""
