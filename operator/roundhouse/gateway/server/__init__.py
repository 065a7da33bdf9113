"""The gateway's process and its listeners."""
