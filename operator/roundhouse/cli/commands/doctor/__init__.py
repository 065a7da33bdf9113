"""`roundhouse doctor`. `visit`, `reader`, `cluster_checks`, `following` and `sensors` do its I/O."""
