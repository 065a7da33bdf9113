"""Reads a model's metadata from a disk, the Hugging Face hub or a URL, without its weights."""
