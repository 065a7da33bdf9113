"""The generated pod."""

from tests.support.specs.rendering import Built, env


def test_the_defaults_avoid_known_failures_of_engines():
    built = Built(accelerator={"type": "nvidia"})
    assert built.pod["enableServiceLinks"] is built.pod["automountServiceAccountToken"] is False
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in built.pod["volumes"]
    assert built.pod["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    assert "NVIDIA_VISIBLE_DEVICES" not in built.env
    for probe, seconds in (("startupProbe", 3600), ("livenessProbe", 120)):
        assert built.container[probe]["periodSeconds"] * built.container[probe]["failureThreshold"] > seconds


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
