"""The gateway's metrics and access log."""
