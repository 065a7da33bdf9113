"""Sums the demand that gateways report, and turns it into a number of replicas."""
