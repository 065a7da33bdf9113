"""Reconciles InferenceEndpoints."""
