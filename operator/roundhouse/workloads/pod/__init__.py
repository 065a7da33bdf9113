"""Builds the engine's pod template."""
