"""The gateway: one OpenAI-compatible address in front of every endpoint.

The gateway reads the Kubernetes API and never writes to it.
"""
