"""Buffers request bodies, and reads or replaces single fields in them."""
