"""The engine `llamacpp`: llama.cpp."""

from roundhouse.engines.llamacpp.server import ENGINE

__all__ = ["ENGINE"]
