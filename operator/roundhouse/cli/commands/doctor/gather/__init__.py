"""Reads from the cluster and the gateway what each check needs, and passes it to `judge`."""
