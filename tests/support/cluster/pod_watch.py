"""Every state that a namespace's pods pass through, which polling would miss."""

import json
import subprocess
import threading

from hack.paths import KUBECONFIG
from hack.tools import tool
from roundhouse.api.names import ENDPOINT_LABEL
from roundhouse.scheduler.nodes import devices_held

GPU = "nvidia.com/gpu"


class PodHistory:
    def __init__(self, namespace):
        self.states = []
        """After each change, the pods by name."""
        # From any version: a watch that insists on the newest times out while no pod changes.
        path = (
            f"/api/v1/namespaces/{namespace}/pods?watch=true&resourceVersion=0&labelSelector={ENDPOINT_LABEL}"
        )
        self._command = [tool("kubectl"), f"--kubeconfig={KUBECONFIG}", "get", f"--raw={path}"]

    def __enter__(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE)
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._reader.join()
        self._process.stdout.close()
        self._process.wait()

    def _read(self):
        pods = {}
        for line in self._process.stdout:
            if line.endswith(b"\n"):
                event = json.loads(line)
                name = event["object"]["metadata"]["name"]
                pods = {key: pod for key, pod in pods.items() if key != name}
                pods |= {} if event["type"] == "DELETED" else {name: event["object"]}
                self.states.append(pods)

    def most_devices(self):
        """Also of pods that the scheduler has only been offered: it is the pool that must keep count."""
        return max(
            sum(devices_held(pod, GPU) for pod in pods.values() if not pod["spec"].get("schedulingGates"))
            for pods in self.states
        )

    def pods_of(self, endpoint):
        return {
            name: pod
            for pods in self.states
            for name, pod in pods.items()
            if pod["metadata"]["labels"][ENDPOINT_LABEL] == endpoint
        }
