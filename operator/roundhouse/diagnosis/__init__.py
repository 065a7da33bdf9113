"""Explains how far a pod's start has come, or why the pod fails and how to fix that. Does no I/O."""
