"""The init containers that put a model in place before the engine starts."""

import re

from roundhouse.api.config import ClusterConfig
from roundhouse.api.downloads import REQUEST_VARIABLE, Download
from roundhouse.api.names import FETCH_CONTAINER, Object
from roundhouse.api.sources import Hub, parse_source
from roundhouse.settings.environment import escape
from roundhouse.settings.flags import compact_json
from roundhouse.settings.weights import CACHE_PATH, HUB_CACHE_VARIABLES
from roundhouse.workloads.pod.storage import CACHE_VOLUME, Storage

# With one of these, the user has taken charge of where the engine finds hub models.
_OWN_HUB_CACHE = HUB_CACHE_VARIABLES | {"HF_HUB_OFFLINE", "VLLM_USE_MODELSCOPE"}
_NEEDS_THE_HUB = re.compile(r"\w/\w|remote.code|(load|config).format|download.dir|tokenizer|code.revision")
_OFF = ("", "0", "false", "no", "off")


def needed_downloads(downloads: list[Download], engine_text: str, user_env: list[Object]) -> list[Download]:
    """`engine_text` is all that the engine is told. A hub model that it finds by id is only fetched ahead."""
    if not any(
        entry["name"] in _OWN_HUB_CACHE and entry.get("value", "1").lower() not in _OFF for entry in user_env
    ):
        return downloads
    return [
        each
        for each in downloads
        if not isinstance(parse_source(each.source), Hub)
        or re.search(rf"{each.folder}(?![\w-])", engine_text)
    ]


def may_go_offline(args: list[str], env: list[Object]) -> bool:
    """Unless the user has decided, or gave a flag that may need more from the hub than the fetch took."""
    is_decided = not _OWN_HUB_CACHE.isdisjoint(entry["name"] for entry in env)
    return not is_decided and not any(map(_NEEDS_THE_HUB.search, args))


def init_containers(
    downloads: list[Download], storage: Storage, engine: Object, config: ClusterConfig
) -> list[Object]:
    """`engine` is the engine's container, whose variables, resources and restrictions they share."""
    shared = {
        "image": config.image.reference,
        "imagePullPolicy": config.image.pull_policy,
        "resources": _without_devices(engine.get("resources", {})),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    security = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    containers = []
    if storage.cache.node:
        # The kubelet makes the folder for root alone, and fsGroup does not apply to a node's folders.
        containers.append(
            {"name": "open-cache", **shared, "command": ["chmod", "g+rwx", CACHE_PATH]}
            | {"volumeMounts": [{"name": CACHE_VOLUME, "mountPath": CACHE_PATH}]}
            | {"securityContext": security | {"runAsUser": 0, "runAsNonRoot": False}}
        )
    if downloads:
        request = {
            "name": REQUEST_VARIABLE,
            "value": escape(compact_json([each.dump() for each in downloads])),
        }
        containers.append(
            {"name": FETCH_CONTAINER, **shared, "args": ["fetch", "--cache", CACHE_PATH]}
            | {
                "env": [*filter(_suits_any_image, engine["env"]), request],
                "envFrom": engine.get("envFrom", []),
            }
            | {
                "volumeMounts": [
                    each for each in engine["volumeMounts"] if not each["mountPath"].startswith("/dev/")
                ]
            }
            | {"securityContext": security}
        )
    return containers


def _suits_any_image(entry: Object) -> bool:
    return entry["name"] != "PATH" and not entry["name"].startswith(("PYTHON", "LD_"))


def _without_devices(resources: Object) -> Object:
    """A quota may demand these of every container. They add nothing, as init containers run alone."""
    return {
        kind: {name: amount for name, amount in resources[kind].items() if "/" not in name}
        for kind in ("requests", "limits")
        if kind in resources
    }
