"""The engine `triton`: Triton Inference Server."""

from roundhouse.engines.triton.server import ENGINE

__all__ = ["ENGINE"]
