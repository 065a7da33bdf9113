"""Reconciles AcceleratorPools."""
