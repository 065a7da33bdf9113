"""The engine `lmi`: AWS's Large Model Inference container."""

from roundhouse.engines.lmi.server import ENGINE

__all__ = ["ENGINE"]
