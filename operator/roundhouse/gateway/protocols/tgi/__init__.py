"""Serves TGI's HTTP API from any engine, by translating to and from /v1/completions. It does no I/O."""
