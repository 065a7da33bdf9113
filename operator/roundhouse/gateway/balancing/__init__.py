"""Chooses the endpoint and the replica for a request, and queues it while none has room."""
