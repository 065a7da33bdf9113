"""The engine `vllm`: vLLM."""

from roundhouse.engines.vllm.server import ENGINE

__all__ = ["ENGINE"]
