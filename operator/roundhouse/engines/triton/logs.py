"""What Triton logs when it fails. The lines of the vLLM inside it are in `vllm/logs.py`."""

from roundhouse.api.status import Reason
from roundhouse.engines import log_patterns as causes
from roundhouse.engines.log_patterns import Cause, LogPatterns

LOG_PATTERNS = LogPatterns(
    failures=(
        causes.SHARED_MEMORY_TOO_SMALL.logged_as(
            "Unable to initialize shared memory key", "Failed to increase the shared memory pool size"
        ),
        causes.NO_DEVICE_VISIBLE.logged_as("but no GPUs are available"),
        causes.MODEL_NOT_FOUND.logged_as("failed to stat file"),
        Cause(
            Reason.WRONG_FORMAT,
            "Give each model of the repository a numbered folder and a valid config.pbtxt",
        ).logged_as("at least one version must be available", "Poll failed for model directory"),
        causes.BACKEND_MISSING.logged_as("unable to find backend library"),
        causes.UNKNOWN_FLAG.logged_as("tritonserver: unrecognized option"),
        causes.BAD_FLAG_VALUE.logged_as("Usage: tritonserver [options]"),
    ),
    follow_up_errors=("failed to load all models",),
)
