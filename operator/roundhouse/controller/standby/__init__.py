"""Carries out a pool's orders to put a pod on standby, and to bring it back."""
