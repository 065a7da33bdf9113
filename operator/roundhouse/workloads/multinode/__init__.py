"""Builds the objects of a replica that has a head and workers."""
