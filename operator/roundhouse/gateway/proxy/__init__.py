"""Sends a request to a replica, and relays the response."""
