"""Reads the files that TGI is started from, and makes an InferenceEndpoint of each server in them."""
