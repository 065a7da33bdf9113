"""Estimates whether a model fits some devices, from its metadata alone. This is `roundhouse plan`.

`readers` reads the metadata, `search` chooses a layout and a context with the arithmetic of `device_memory`,
and `report`, `advice` and `endpoint` present the result. What differs between engines comes from each
engine's `MemoryModel`.
"""
