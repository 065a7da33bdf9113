"""Holds the devices of pools with sharing through placeholder pods, and checks their nodes."""
