"""A plugin that makes vLLM's CPU build accept sleep mode, and run the worker in pretend_gpu_worker.py."""

import os

from vllm.platforms.cpu import CpuPlatform

HAS_KV_CACHE_SIZE = "PRETEND_GPU_HAS_KV_CACHE_SIZE"
"""The variable that tells the worker's process whether the command line fixed the size of the KV cache."""

_configure_for_cpu = CpuPlatform.check_and_update_config


def _configure(config) -> None:
    """Configure vLLM for the CPU, with the pretend worker."""
    # The image's VLLM_CPU_KVCACHE_SPACE is about to replace the size, which keeps the real cache small.
    os.environ.setdefault(HAS_KV_CACHE_SIZE, "1" if config.cache_config.kv_cache_memory_bytes else "")
    _configure_for_cpu(config)
    config.parallel_config.worker_cls = "pretend_gpu_worker.PretendGpuWorker"


def register() -> None:
    # The CPU build cannot load what it compiled ahead of time, and Roundhouse takes this pod for a CUDA one.
    os.environ.setdefault("VLLM_USE_AOT_COMPILE", "0")
    CpuPlatform.check_and_update_config = staticmethod(_configure)
    CpuPlatform.is_sleep_mode_available = staticmethod(lambda: True)
