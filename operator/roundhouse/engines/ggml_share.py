"""What llama.cpp and Ollama have in common when they get a part of a device.

Neither engine has a limit on its memory, but each takes a fixed amount once its context, batch and layers
are fixed. So the engine's module fixes those, and its start script compares the amount with the share.
"""

from dataclasses import replace

from roundhouse.api.quantities import MIB
from roundhouse.settings.values import Settings

GGML_RUNTIME_BYTES = 768 * MIB
"""What the driver and the kernels take on a device. The sizes that the engines report leave it out.

llama.cpp took 612 to 707 MiB beyond its own estimate on an H200 with CUDA 13.
"""

_DEFAULT_CONTEXT = 4096


def with_fixed_context(settings: Settings) -> Settings:
    """Return the settings with a context length of 4096, if they have a share and no length of their own.

    Left to itself, an engine picks the length by the whole device's memory.
    """
    if settings.share is None or settings.max_model_len:
        return settings
    return replace(settings, max_model_len=_DEFAULT_CONTEXT)
