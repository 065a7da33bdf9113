"""Objects and tools' output for doctor's tests. The output is made up, in the tools' formats."""

from roundhouse.api.names import SYSTEM_NAMESPACE
from roundhouse.workloads.children import supporting_resources
from tests.support.specs.rendering import Built, endpoint

SMI_HEALTHY = "0, GPU-aa, 61, 0x0000000000000004, 0, 16, 16, 70100\n"
SMI_HEALTHY += "1, GPU-bb, 58, 0x0000000000000001, 0, 16, 16, 70100\n"
SMI_HOT = "0, GPU-aa, 91, 0x0000000000000048, 0, 16, 16, 70100\n"
SMI_HOT += "1, GPU-bb, 58, 0x0000000000000000, 0, 16, 16, 70100\n"
PROCESSES = "GPU-aa, 70000, VLLM::Worker_TP0\nGPU-bb, 69000, python3 -c a, b\nGPU-bb, 1000, python3\n"


def topology(link):
    """Return what `nvidia-smi topo -m` prints for two GPUs with this link between them."""
    return (
        "\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
        f"GPU0\t X \t{link}\tSYS\t0-15\t0\t\tN/A\n"
        f"GPU1\t{link}\t X \tPIX\t0-15\t0\t\tN/A\n"
        "NIC0\tSYS\tPIX\t X \n\nLegend:\n\n  X    = Self\n"
    )


def dcgm(field, value, uuid="GPU-aa", pod="chat", **more):
    """Return one of the DCGM exporter's metrics. `more` are further labels."""
    labels = {"gpu": "0", "UUID": uuid, "namespace": "lab", "pod": pod} | more
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return f"# TYPE DCGM_FI_DEV_{field} counter\nDCGM_FI_DEV_{field}{{{pairs}}} {value}\n"


def qaic(number, status="Ready", lanes=8, programs=1):
    """Return what `qaic-util -q` prints for one card."""
    lines = [f"Status:{status}", "PCI Address:0000:03:00.0", "Max Link Width:x8"]
    lines += [f"Current Link Width:x{lanes}", f"Dev Link:/dev/accel/accel{number} "]
    lines += ["Nsp Total:16", "Nsp Free:0", f"Networks Active:{programs}"] if status == "Ready" else []
    return "\n\t".join([f"QID {number}", *lines]) + "\n"


def running_status(address="10.0.0.1"):
    return {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}


def engine_pod(name, node="a", address="10.0.0.1", values=None, sharing=None, **spec):
    """Return the pod and the policies that the operator would make for an endpoint in `lab`."""
    built = Built(values, sharing=sharing, **spec)
    owner = type(built.endpoint).model_validate(endpoint(name, "lab", **{"model": "org/repo"} | spec))
    labels = built.revision.pod["metadata"]["labels"] | {"roundhouse.dev/endpoint": name}
    pod = {
        "metadata": built.revision.pod["metadata"] | {"name": name, "namespace": "lab", "labels": labels},
        "spec": built.pod | {"nodeName": node},
        "status": running_status(address),
    }
    children = supporting_resources(owner, built.revision, built.config, SYSTEM_NAMESPACE, 1)
    return pod, [each for each in children if each["kind"] == "NetworkPolicy"]


def node(name, labels=None, capacity=None, allocatable=None, **spec):
    status = {
        "capacity": capacity or {},
        "allocatable": allocatable or capacity or {},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return {"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status}


def endpoint_with_status(name="chat", phase="Ready", degraded=None, available=True, **spec):
    """Return an endpoint in `lab` with a status. `degraded` is a reason and a message."""
    reason, message = degraded or ("Serving", "1 of 1 replicas ready")
    truths = {"Ready": not degraded, "Available": available, "Degraded": bool(degraded)}
    conditions = [
        {"type": kind, "status": str(holds), "reason": reason, "message": message}
        for kind, holds in truths.items()
    ]
    item = endpoint(name, "lab", **{"engine": "vllm", "model": "org/repo"} | spec)
    item["metadata"]["generation"] = 1
    return item | {"status": {"observedGeneration": 1, "phase": phase, "conditions": conditions}}
