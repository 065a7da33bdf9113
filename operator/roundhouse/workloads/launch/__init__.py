"""Turns an endpoint's spec into the engine's command line and environment."""
