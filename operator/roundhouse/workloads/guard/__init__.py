"""The guard: a proxy in an engine's pod, which admits only Roundhouse."""
