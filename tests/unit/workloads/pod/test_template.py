"""The generated pod and its siblings."""

import pytest

from roundhouse.api.errors import SpecError
from roundhouse.api.names import REVISION_LABEL
from roundhouse.workloads.children import children
from roundhouse.workloads.host_access import check_host_access
from tests.support.specs.rendering import Built, env


def objects(**spec):
    built = Built(**spec)
    return {
        each["kind"]: each["spec"] for each in children(built.endpoint, built.revision, built.config, "home")
    }


def test_hard_won_defaults():
    built = Built(accelerator={"type": "nvidia"})
    assert built.pod["enableServiceLinks"] is built.pod["automountServiceAccountToken"] is False
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in built.pod["volumes"]
    assert built.pod["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    assert "NVIDIA_VISIBLE_DEVICES" not in built.env
    for probe, seconds in (("startupProbe", 3600), ("livenessProbe", 120)):
        assert built.container[probe]["periodSeconds"] * built.container[probe]["failureThreshold"] > seconds


@pytest.mark.parametrize(
    ("spec", "strategy"),
    [
        ({}, {"maxSurge": 1, "maxUnavailable": 0}),
        ({"accelerator": {"type": "nvidia"}}, None),
        ({"accelerator": {"type": "nvidia"}, "replicas": 2}, {"maxSurge": 0, "maxUnavailable": 1}),
        (
            {"accelerator": {"type": "nvidia"}, "rollout": {"strategy": "Surge"}},
            {"maxSurge": 1, "maxUnavailable": 0},
        ),
        ({"rollout": {"strategy": "Replace"}}, None),
    ],
)
def test_strategy(spec, strategy):
    whole = {"type": "RollingUpdate", "rollingUpdate": strategy} if strategy else {"type": "Recreate"}
    assert objects(**spec)["Deployment"]["strategy"] == whole


def admits(policy, namespace, labels):
    """Evaluates the policy, as the test cluster has nothing that enforces one."""
    return any(
        peer["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": namespace}
        and peer.get("podSelector", {}).get("matchLabels", {}).items() <= labels.items()
        for rule in policy["ingress"]
        for peer in rule["from"]
    )


def test_the_policy_admits_roundhouse_and_whom_the_admin_names():
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    made = objects(values={"networkPolicy": {"extraFrom": [monitoring]}})
    policy, engine = made["NetworkPolicy"], made["Deployment"]["template"]["metadata"]["labels"]
    gateway = {"app.kubernetes.io/name": "roundhouse"}
    assert policy["podSelector"]["matchLabels"].items() <= engine.items()
    assert admits(policy, "home", gateway)
    assert admits(policy, "monitoring", {})
    assert not admits(policy, "default", gateway)
    assert not admits(policy, "home", engine)
    assert "NetworkPolicy" not in objects(values={"networkPolicy": {"enabled": False}})


def test_tritons_metrics_port_is_open_only_to_whom_the_admin_names():
    def peers_by_port(**spec):
        rules = objects(**spec)["NetworkPolicy"]["ingress"]
        return {port["port"]: rule["from"] for rule in rules for port in rule["ports"]}

    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    values = {"networkPolicy": {"extraFrom": [monitoring]}}
    triton = {"engine": "triton", "model": "pvc://models/repository"}
    assert peers_by_port(values=values, **triton)[8002] == [monitoring]
    assert set(peers_by_port(**triton)) == set(peers_by_port(values=values)) == {"http"}


def test_cluster_values_reach_the_pod():
    values = {
        "imageRegistry": "mirror.example.com/ai/",
        "accelerators": {
            "nvidia": {"runtimeClassName": "nvidia"},
            "mig": {"base": "nvidia", "resource": "nvidia.com/mig-1g.5gb", "nodeSelector": {"pool": "mig"}},
        },
        "podDefaults": {
            "env": env(HF_ENDPOINT="a", B="a"),
            "imagePullSecrets": [{"name": "m"}],
            "caBundle": "PEM",
        },
    }
    built = Built(values, accelerator={"type": "mig"}, env=env(B="b"))
    assert built.container["image"].startswith("mirror.example.com/ai/vllm/vllm-openai:")
    assert built.container["resources"]["limits"] == {"nvidia.com/mig-1g.5gb": "1"}
    assert (built.pod["runtimeClassName"], built.pod["nodeSelector"]) == ("nvidia", {"pool": "mig"})
    assert (built.env["HF_ENDPOINT"], built.env["B"]) == ("a", "b")
    assert built.pod["imagePullSecrets"] == [{"name": "m"}]
    assert built.revision.pod["metadata"]["annotations"]["roundhouse.dev/ca-bundle"] == "PEM"
    assert built.env["SSL_CERT_FILE"].endswith("/ca.pem")


def test_pod_template_merges_by_kubernetes_keys():
    engine = {
        "name": "engine",
        "env": [{"name": "HOME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "livenessProbe": {"tcpSocket": {"port": "http"}},
        "readinessProbe": None,
        "securityContext": {"runAsUser": 0},
    }
    spec = {
        "containers": [{"name": "side", "image": "s"}, engine],
        "volumes": [{"name": "tmp", "ephemeral": {}}],
    }
    built = Built(podTemplate={"metadata": {"labels": {"team": "a"}}, "spec": spec})
    assert [container["name"] for container in built.pod["containers"]] == ["engine", "side"]
    assert built.args == Built().args
    assert built.container["env"][0] == engine["env"][0]
    assert "httpGet" not in built.container["livenessProbe"]
    assert "readinessProbe" not in built.container
    assert built.container["securityContext"]["runAsNonRoot"] is False
    assert [volume for volume in built.pod["volumes"] if volume["name"] == "tmp"] == spec["volumes"]
    assert built.revision.pod["metadata"]["labels"]["team"] == "a"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"metadata": {"labels": {"roundhouse.dev/endpoint": "other"}}}, "Roundhouse's own"),
        ({"metadata": {"labels": {"app.kubernetes.io/name": "roundhouse"}}}, "Roundhouse's own"),
        ({"metadata": {"labels": {"device.roundhouse.dev/accel-accel0": "no"}}}, "Roundhouse's own"),
        ({"spec": {"containers": [{"name": "engine", "args": ["--x"]}]}}, "the endpoint's own args"),
        ({"spec": {"containers": [{"name": "vllm"}]}}, "named engine"),
        ({"spec": {"containers": {"name": "engine"}}}, "containers: must be a list"),
        ({"spec": {"containers": None}}, "cannot be removed"),
        ({"spec": {"volumes": [{"emptyDir": {}}]}}, r"volumes\[0\]: needs name"),
        ({"spec": {"securityContext": "none"}}, "must be a mapping"),
    ],
)
def test_malformed_pod_templates(template, words):
    with pytest.raises(SpecError, match=words):
        Built(podTemplate=template)


def mounting(path, read_only=True):
    engine = {
        "name": "engine",
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": read_only}],
    }
    return {"volumes": [{"name": "host", "hostPath": {"path": path}}], "containers": [engine]}


def sidecar(kind="containers", **fields):
    return {kind: [{"name": "side", "image": "s", **fields}]}


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        (mounting("/mnt/models"), True),
        (mounting("/mnt/models/a/"), True),
        (mounting("/mnt/models-other"), False),
        (mounting("/mnt/models/../../etc"), False),
        (mounting("//etc"), False),
        (mounting("/mnt/models", read_only=False), False),
        (mounting("/scratch", read_only=False), True),
        (mounting("/scratch/link"), False),
        ({"hostNetwork": False, "nodeSelector": {"privileged": "yes"}}, True),
        ({"hostPID": True}, False),
        (sidecar(securityContext={"privileged": True}), False),
        (sidecar("initContainers", securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), False),
        (sidecar(ports=[{"containerPort": 1, "hostPort": 1}]), False),
        ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, False),
    ],
)
def test_host_access(spec, allowed):
    grants = [
        {"namespace": "default", "paths": ["/mnt/models/"], "writablePaths": ["/scratch"]},
        {
            "namespace": "trusted",
            "paths": ["/"],
            "writablePaths": ["/mnt/models", "/scratch"],
            "privileged": True,
        },
    ]
    built = Built({"hostAccess": grants}, podTemplate={"spec": spec})
    check_host_access(built.revision.pod, "trusted", built.config)
    if allowed:
        check_host_access(built.revision.pod, "default", built.config)
    else:
        with pytest.raises(SpecError, match=r"\{namespace: default, .*\} to the chart's hostAccess"):
            check_host_access(built.revision.pod, "default", built.config)


def test_only_what_affects_pods_makes_a_revision():
    plain = Built().revision
    assert plain.pod["metadata"]["labels"][REVISION_LABEL] == plain.id
    assert Built(replicas=3, aliases=["a"], rollout={"strategy": "Replace"}, engine="vllm").revision == plain
    assert Built({"imageRegistry": "other"}).revision.id == plain.id
    assert Built(options={"dtype": "float16"}).revision.id != plain.id

    one_key = [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "map", "key": "a"}}}]
    ids = [
        Built(config_maps={"map": data}, env=one_key).revision.id
        for data in ({"a": "1"}, {"a": "1", "b": "2"}, {"a": "2"})
    ]
    assert ids[0] == ids[1] != ids[2]


def test_revision_ids_never_change():
    # If this fails, upgrading Roundhouse would restart every model.
    spec = {
        "accelerator": {"type": "nvidia", "count": 2},
        "options": {"memoryFraction": 0.5, "cudaGraphs": False},
        "env": env(A="$(B)"),
        "envFrom": [{"configMapRef": {"name": "map"}}],
        "resources": {"limits": {"memory": "1Gi", "cpu": 2}},
        "podTemplate": {"spec": {"priorityClassName": "high"}},
    }
    assert [Built().revision.id, Built(config_maps={"map": {"B": "$"}}, **spec).revision.id] == [
        "282c85fb33",
        "b680d53769",
    ]
