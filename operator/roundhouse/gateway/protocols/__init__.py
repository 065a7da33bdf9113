"""The formats of the APIs that clients and engines speak."""
