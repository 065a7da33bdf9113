"""A vLLM worker that computes on the CPU, and books a pretend GPU's memory as a CUDA worker would take it."""

import ctypes
import math
import os

from pretend_gpu_plugin import HAS_KV_CACHE_SIZE
from vllm.v1.worker.cpu_worker import CPUWorker

CONTEXT_MIB = 512
"""The CUDA context, which comes on top of --gpu-memory-utilization and stays during a sleep."""

_driver = ctypes.CDLL("/opt/pretend-gpu/libpretend-gpu.so")


def _book(mebibytes: int) -> None:
    """Make this process hold that much of each of the pod's GPUs, in place of what it held."""
    if not _driver.pretend_gpu_book(ctypes.c_long(mebibytes)):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {mebibytes} MiB on a pretend GPU")


class PretendGpuWorker(CPUWorker):
    def init_device(self) -> None:
        size = _driver.pretend_gpu_size()
        self._awake_mib = min(math.floor(size * self.cache_config.gpu_memory_utilization) + CONTEXT_MIB, size)
        self._neighbours_at_start = _driver.pretend_gpu_used_by_others()
        self._is_asleep = False
        _book(self._awake_mib)
        super().init_device()

    def determine_available_memory(self) -> int:
        """Fail as a CUDA worker does if it measures the KV cache's size while a neighbour frees memory."""
        has_shrunk = _driver.pretend_gpu_used_by_others() < self._neighbours_at_start
        if has_shrunk and not os.environ[HAS_KV_CACHE_SIZE]:
            raise AssertionError("Error in memory profiling. Another process released pretend GPU memory")
        return super().determine_available_memory()

    def sleep(self, level: int = 1) -> None:
        # Without --enable-sleep-mode, a CUDA worker too reports success and frees nothing.
        if self.model_config.enable_sleep_mode:
            _book(CONTEXT_MIB)
            self._is_asleep = True

    def wake_up(self, tags: list[str] | None = None) -> None:
        _book(self._awake_mib)
        self._is_asleep = False

    def execute_model(self, scheduler_output):
        if self._is_asleep and scheduler_output.total_num_scheduled_tokens > 0:
            raise RuntimeError("CUDA error: an illegal memory access was encountered: the worker is asleep")
        return super().execute_model(scheduler_output)
