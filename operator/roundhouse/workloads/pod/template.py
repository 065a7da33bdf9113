"""The engine's pod template, before the user's `podTemplate` is laid over it."""

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint, Spec
from roundhouse.api.errors import SpecError
from roundhouse.api.limits import LIMITS_ANNOTATION
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.engines.registry import ENGINES
from roundhouse.settings.command import FILES_PATH, Command
from roundhouse.settings.environment import GROUP_VARIABLE, POD_IP_VARIABLE, POD_NAME_VARIABLE, escape
from roundhouse.settings.flags import compact_json
from roundhouse.settings.weights import CACHE_PATH
from roundhouse.workloads.labels import common_labels, head_selector
from roundhouse.workloads.launch.configure import Launch
from roundhouse.workloads.launch.gateway_limits import finishes_requests, limits_of
from roundhouse.workloads.pod import prestop as draining
from roundhouse.workloads.pod.accelerators import Hardware, device_resources
from roundhouse.workloads.pod.devices import Devices
from roundhouse.workloads.pod.images import default_image
from roundhouse.workloads.pod.init_containers import init_containers, may_go_offline, needed_downloads
from roundhouse.workloads.pod.probes import probes
from roundhouse.workloads.pod.storage import Storage, Volume

USER_ID = 2000  # vLLM's own user
HOME = "/home/engine"

_CA_FOLDER = "/etc/roundhouse/ca"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_PLACE_IN_GROUP = [
    {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}
    for name, path in (
        (GROUP_VARIABLE, f"metadata.labels['{names.GROUP_LABEL}']"),
        (POD_NAME_VARIABLE, "metadata.name"),
        (POD_IP_VARIABLE, "status.podIP"),
    )
]


def pod_template(
    endpoint: Endpoint,
    launch: Launch,
    hardware: Hardware,
    devices: Devices,
    storage: Storage,
    config: ClusterConfig,
    home: str,
) -> Object:
    spec, command, engine = endpoint.spec, launch.command, ENGINES[endpoint.spec.engine]
    as_root = engine.needs_root or hardware.needs_root or devices.privileged
    volumes = [*_own_volumes(command, config), *storage.volumes, *devices.volumes]
    drain_seconds = draining.drain_seconds(spec, launch.settings)
    is_patient = finishes_requests(command.verdicts) or any(
        engine.syntax.canonical(word.partition("=")[0]) == engine.finishing_flag for word in launch.args
    )
    container: Object = {
        "name": names.ENGINE_CONTAINER,
        "image": spec.image or default_image(spec.engine, command.image_variant, hardware, config),
        "command": [escape(word) for word in command.program],
        "args": launch.args,
        "env": _env(launch, hardware, config),
        "envFrom": _secrets(spec),
        "ports": [
            {"name": names.HTTP_PORT_NAME, "containerPort": launch.settings.port, "protocol": "TCP"},
            *devices.ports,
        ],
        "resources": _resources(spec, devices, config),
        "volumeMounts": [volume.mount() for volume in volumes],
        **probes(command.health_path or engine.health_path, command.ready_check),
        "lifecycle": {
            "preStop": draining.hook(home, launch.settings.port, drain_seconds, is_patient=is_patient)
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",  # for when logs cannot be read
        "securityContext": _container_security(as_root, devices.privileged),
    }
    engine_text = compact_json([container["command"], launch.args, container["env"], command.files])
    downloads = needed_downloads(command.weights.downloads, engine_text, launch.env)
    first = init_containers(downloads, storage, container, config)
    chosen = [*(entry.dump() for entry in config.pod_defaults.env + hardware.env), *launch.env]
    if command.works_offline and may_go_offline(spec.args, chosen):
        container["env"] = [*container["env"], {"name": "HF_HUB_OFFLINE", "value": "1"}]
    others = [entry for entry in container["env"] if entry["name"] != draining.POD_UID["name"]]
    container["env"] = [*others, draining.POD_UID]
    pod = {
        "initContainers": [_without_empty(each) for each in first],
        "containers": [_without_empty(container)],
        "volumes": list({volume.name: volume.declaration() for volume in volumes}.values()),
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "automountServiceAccountToken": False,
        "securityContext": _pod_security(as_root, storage),
        "terminationGracePeriodSeconds": drain_seconds + draining.EXIT_SECONDS,
        # Else each container's program is process 1, which no signal ends unless it has a handler.
        "shareProcessNamespace": True,
        "runtimeClassName": hardware.runtime_class_name,
        "nodeSelector": _node_selector(spec, hardware),
        "tolerations": _tolerations(spec, hardware),
        "imagePullSecrets": [secret.dump() for secret in config.pod_defaults.image_pull_secrets],
    }
    name = endpoint.metadata.name
    labels = common_labels(name) | head_selector(name) | {names.ENGINE_LABEL: spec.engine} | devices.labels
    return {
        "metadata": {"labels": labels, "annotations": _annotations(launch, config)},
        "spec": _without_empty(pod) | devices.pod_fields,
    }


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _annotations(launch: Launch, config: ClusterConfig) -> Object:
    command = launch.command
    annotations = {
        names.SERVED_MODEL_ANNOTATION: command.served_model or launch.settings.served_name,
        names.ADAPTERS_ANNOTATION: compact_json(command.selectors) if command.selectors else None,
        LIMITS_ANNOTATION: compact_json(limits_of(launch.settings, launch.model, command.verdicts).dump()),
        names.CA_BUNDLE_ANNOTATION: config.pod_defaults.ca_bundle or None,
        "kubectl.kubernetes.io/default-container": names.ENGINE_CONTAINER,
    }
    return _without_empty(annotations) | {
        _file_annotation(path): text for path, text in command.files.items()
    }


def _file_annotation(path: str) -> str:
    return names.FILE_ANNOTATION_PREFIX + names.digest(path)


def _own_volumes(command: Command, config: ClusterConfig) -> list[Volume]:
    volumes = [
        Volume("home", HOME, {"emptyDir": {}}),
        Volume("tmp", "/tmp", {"emptyDir": {}}),
        Volume("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}),  # the default 64 MB breaks NCCL
    ]
    if config.pod_defaults.ca_bundle:
        volumes.append(Volume("ca", _CA_FOLDER, _from_annotations({"ca.pem": names.CA_BUNDLE_ANNOTATION})))
    if command.files:
        files = {path: _file_annotation(path) for path in command.files}
        volumes.append(Volume("files", FILES_PATH, _from_annotations(files)))
    return volumes


def _from_annotations(files: dict[str, str]) -> Object:
    """Files that belong to the pod template, and so to its revision, as a ConfigMap's would not."""
    items = [
        {"path": path, "fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{annotation}']"}}
        for path, annotation in files.items()
    ]
    return {"downwardAPI": {"items": items}}


def _env(launch: Launch, hardware: Hardware, config: ClusterConfig) -> list[Object]:
    caches = CACHE_PATH if launch.command.weights.needs_cache else f"{HOME}/.cache"
    # USER, because the image may have no name for the user id, and PyTorch asks for one.
    own = {"HOME": HOME, "USER": "engine", "HF_HOME": f"{caches}/huggingface"}
    if config.pod_defaults.ca_bundle:
        own |= dict.fromkeys(_CA_VARIABLES, f"{_CA_FOLDER}/ca.pem")
    entries = [
        *({"name": name, "value": value} for name, value in own.items()),
        *(entry.dump() for entry in config.pod_defaults.env + hardware.env),
        *launch.env,
    ]
    # First, as a variable can refer only to earlier ones.
    first = _PLACE_IN_GROUP if launch.settings.workers else []
    last = {entry["name"]: entry for entry in (*entries, *first)}
    return [entry for entry in (*first, *entries) if last[entry["name"]] is entry]


def _secrets(spec: Spec) -> list[Object]:
    credentials = [{"secretRef": {"name": spec.credentials.secret_name}}] if spec.credentials else []
    return [source.dump() for source in spec.env_from if source.secret_ref] + credentials


def _resources(spec: Spec, devices: Devices, config: ClusterConfig) -> Object:
    resources: Object = {}
    for kind, amounts in spec.resources:
        resources[kind] = {name: str(amount) for name, amount in amounts.items()}
        for name in device_resources(config) & amounts.keys():
            if resources[kind][name] != devices.limits.get(name, "0"):
                message = f"resources.{kind}: ask for {name} through accelerator.type and accelerator.count"
                raise SpecError(Reason.INVALID_SPEC, message)
    resources["limits"] |= devices.limits
    return _without_empty(resources | {"claims": devices.claims})


def _node_selector(spec: Spec, hardware: Hardware) -> dict[str, str]:
    for key, value in hardware.node_selector.items():
        if spec.node_selector.get(key, value) != value:
            raise SpecError(
                Reason.INVALID_SPEC, f"nodeSelector.{key}: the profile {hardware.name} needs {value}"
            )
    return spec.node_selector | hardware.node_selector


def _tolerations(spec: Spec, hardware: Hardware) -> list[Object]:
    own = [toleration.dump() for toleration in spec.tolerations]
    return own + [toleration for toleration in hardware.tolerations if toleration not in own]


def _pod_security(as_root: bool, storage: Storage) -> Object:
    user = {"runAsUser": 0} if as_root else {"runAsNonRoot": True, "runAsUser": USER_ID}
    security: Object = user | {"runAsGroup": 0, "seccompProfile": {"type": "RuntimeDefault"}}
    if storage.claims or storage.cache.claim_name:
        security |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    return security


def _container_security(as_root: bool, privileged: bool) -> Object:
    if privileged:
        return {"privileged": True}
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": not as_root,
        "capabilities": {"drop": ["ALL"]},
    }
