"""Runs Kubernetes without Docker: the real Kubernetes programs, in their own Linux namespaces.

`backend` starts `supervisor`, which stays on the host and owns the cgroups and the listening ports. The
supervisor starts `node` as process 1 of the namespaces, and `node` runs what `programs` lists.
"""
