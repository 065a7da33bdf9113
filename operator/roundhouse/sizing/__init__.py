"""Whether a model fits some devices, from its metadata alone."""
