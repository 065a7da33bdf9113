"""The engine `ollama`: Ollama."""

from roundhouse.engines.ollama.server import ENGINE

__all__ = ["ENGINE"]
