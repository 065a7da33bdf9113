"""Finding the gateway's pod and its admin key."""

import base64

import pytest

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.objects import Pod
from roundhouse.cli.client import discovery
from roundhouse.kube.client import ApiError, Client


def gateway_pod(namespace, ready=True, args=()):
    raw = {
        "metadata": {"name": "gateway", "namespace": namespace},
        "spec": {"containers": [{"name": "gateway", "args": list(args)}]},
        "status": {"conditions": [{"type": "Ready", "status": str(ready)}]},
    }
    return Pod.parse(raw)


class FakeClient(Client):
    """A client with a fixed response for each namespace. A number is raised as an HTTP status."""

    def __init__(self, **responses):
        self.responses = responses

    async def call(self, method, path, **_):
        response = self.responses[
            path.split("/")[4].replace("-", "_") if "namespaces" in path else "everywhere"
        ]
        if isinstance(response, int):
            raise ApiError(response, "refused")
        return {"items": [pod.raw for pod in response]} if isinstance(response, list) else response


@pytest.mark.parametrize("in_default_namespace", [[], 403])
async def test_a_gateway_in_another_namespace_is_found(in_default_namespace):
    pods = [gateway_pod("ml", ready=False), gateway_pod("ml")]
    assert (
        await discovery.find_gateway_pod(
            FakeClient(roundhouse_system=in_default_namespace, everywhere=pods), None
        )
        == pods[1]
    )


@pytest.mark.parametrize(
    ("everywhere", "words"),
    [
        ([], "install Roundhouse"),
        (403, "give --gateway-namespace"),
        (401, "log in again"),
        ([gateway_pod("ml", ready=False)], "no gateway pod is ready"),
        ([gateway_pod("ml", ready=False), gateway_pod("tenant")], "ml, tenant: choose one"),
    ],
)
async def test_no_gateway_is_found(everywhere, words):
    with pytest.raises(RoundhouseError, match=words):
        await discovery.find_gateway_pod(FakeClient(roundhouse_system=[], everywhere=everywhere), None)


async def test_the_key_comes_from_the_gateways_own_namespace_unless_keys_are_off():
    secret = {"data": {"key": base64.b64encode("\ufeffrh-key\r\n".encode())}}
    assert await discovery.read_admin_key(FakeClient(ml=secret), gateway_pod("ml")) == "rh-key"
    assert await discovery.read_admin_key(FakeClient(ml=403), gateway_pod("ml", args=["--no-auth"])) is None


@pytest.mark.parametrize(
    ("secret", "words"), [(403, "may not read"), (404, "does not exist"), ({}, "no usable")]
)
async def test_no_key_is_found(secret, words):
    with pytest.raises(RoundhouseError, match=f"{words}.*ROUNDHOUSE_API_KEY"):
        await discovery.read_admin_key(FakeClient(ml=secret), gateway_pod("ml"))
