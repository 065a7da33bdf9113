"""Finds where one replica goes, and who must make room for it. Start at `choose.py`."""
