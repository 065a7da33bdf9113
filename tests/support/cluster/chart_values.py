"""The chart values of the install that all cluster tests share.

A test that installs the chart again has to run alone, and takes long. So the profiles and grants that single
tests need are all here from the start. The grants are for namespaces with fixed names.
"""

from contextlib import contextmanager

from hack.clients import kubectl
from hack.paths import MODELS_ON_NODE
from tests.support.cluster.namespace import Space

DEVICE_CLASS = "roundhouse-test"
NODE_CACHE = "/var/lib/roundhouse/cache"

_DEVICE_FILES = {"paths": ["/dev/accel", "/var/lib/qpcs"], "privileged": True}
_HOST_ACCESS = {
    "device-files": _DEVICE_FILES,
    "device-files-neighbour": _DEVICE_FILES,
    "hub-cache": {"writablePaths": [f"{NODE_CACHE}/hub-cache"]},
    "node-disk": {"paths": [str(MODELS_ON_NODE)], "writablePaths": [f"{NODE_CACHE}/node-disk"]},
}

CHART_VALUES = {
    "accelerators": {"dra": {"base": "nvidia", "deviceClassName": DEVICE_CLASS}},
    "hostAccess": [grant | {"namespace": name} for name, grant in _HOST_ACCESS.items()],
}


@contextmanager
def space_with_host_access(name):
    """Yield the namespace of one of the grants above, without Pod Security."""
    assert name in _HOST_ACCESS
    # An earlier run's namespace may still be terminating.
    kubectl("delete", "namespace", name, "--ignore-not-found")
    with Space(name) as space:
        space.enforce("privileged")
        yield space
