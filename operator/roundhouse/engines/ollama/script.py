"""Fits start.sh to one pod."""

import re

from roundhouse.engines.ggml_share import GGML_RUNTIME_BYTES
from roundhouse.engines.ollama.standby import PLACEMENT_MODEL
from roundhouse.engines.scripts import load_script
from roundhouse.settings.values import Settings

_SCRIPT = (
    load_script(__package__, "start.sh")
    .replace("@RUNTIME_BYTES@", str(GGML_RUNTIME_BYTES))
    .replace("@PLACEMENT_MODEL@", PLACEMENT_MODEL)
)
_SECTION = re.compile(r"^ *# begin (.+?)\n(.*?)^ *# end\n", re.MULTILINE | re.DOTALL)


def start_script(settings: Settings) -> str:
    """Return the text of start.sh, with only those of its sections that apply to the pod.

    A section is the lines between `# begin NAME` and `# end`.
    """
    has_share = settings.share is not None
    applies = {
        "share": has_share,
        "all layers": has_share and settings.gpu_layers is None,
        "standby": settings.standby,
        "share or standby": has_share or settings.standby,
    }
    return _SECTION.sub(lambda section: section[2] if applies[section[1]] else "", _SCRIPT)
