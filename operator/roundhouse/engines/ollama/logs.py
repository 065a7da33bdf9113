"""What Ollama logs when it fails. The lines of the llama.cpp inside it are in `llamacpp/logs.py`."""

from roundhouse.api.status import Reason
from roundhouse.engines import log_patterns as causes
from roundhouse.engines.log_patterns import Cause, LogPatterns

LOG_PATTERNS = LogPatterns(
    failures=(
        causes.HOST_OUT_OF_MEMORY.logged_as("model requires more system memory"),
        causes.ACCESS_DENIED.logged_as("pull model manifest: 403"),
        causes.MODEL_NOT_FOUND.logged_as(
            "pull model manifest: file does not exist", "model '…' not found", "invalid model name"
        ),
        causes.NOT_GGUF.logged_as("supplied file was not in GGUF format", "invalid file magic"),
        causes.FILE_DAMAGED.logged_as("digest mismatch"),
        causes.UNSUPPORTED_ARCHITECTURE.logged_as("pull model manifest: 412"),
        Cause(Reason.CONTAINER_CONFIG, "Set HOME in env to a writable folder").logged_as(
            "$HOME is not defined"
        ),
    ),
    cpu_fallbacks=(
        causes.ON_CPU_WITH_OLD_DRIVER.logged_as("NVIDIA driver too old"),
        causes.ON_CPU_WITHOUT_DEVICE.logged_as('msg="inference compute" id=cpu'),
    ),
    follow_up_errors=("process has terminated",),
)
