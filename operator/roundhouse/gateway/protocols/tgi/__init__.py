"""TGI's HTTP API, spoken over an engine's /v1/completions. Nothing here does I/O."""
