"""The table of `roundhouse ps`."""

from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.ps.text import format_models

ENTRY = {
    "name": "chat",
    "namespace": "lab",
    "engine": "vllm",
    "state": "Ready",
    "reason": "Serving",
    "message": "1 of 1 replicas ready",
    "pool": None,
    "accelerator": "nvidia x1",
    "readyReplicas": 1,
    "pods": [{"name": "chat-1", "node": "gpu-1", "ready": True, "stopping": False}],
    "inFlight": 0,
    "waiting": 0,
    "idleSeconds": 303.9,
}


def test_the_table_has_one_line_a_model_whatever_its_words():
    hostile = ENTRY | {"name": "[red]a\x1b[2J\nb", "reason": "EngineCrashed", "pods": [], "readyReplicas": 0}
    models = [ModelState.parse(each) for each in (ENTRY, hostile | {"idleSeconds": None, "later": 1})]
    heading, first, second = format_models(models, with_namespace=True).split("\n")
    assert " ".join(first.split()) == "lab [red]a [2J b vllm Ready 0/0 nvidia x1 - - 0 0 - - EngineCrashed"
    assert " ".join(second.split()) == "lab chat vllm Ready 1/1 nvidia x1 - gpu-1 0 0 5m3s - -"
    assert heading.index("IDLE") == second.index("5m3s")
    assert format_models(models, with_namespace=False).startswith("NAME ")


def test_shares_standby_and_the_kind_of_the_last_wake():
    def row(**fields):
        return " ".join(format_models([ModelState.parse(ENTRY | fields)], with_namespace=False).split()[12:])

    standby = {"state": "Standby", "reason": "Standby", "readyReplicas": 0, "accelerator": "4Gi of nvidia"}
    assert row(**standby, lastWake={"kind": "Cold", "seconds": 72.5}) == (
        "chat vllm Standby 0/1 4Gi of nvidia - gpu-1 0 0 5m3s cold 1m12s -"
    )
    assert row(lastWake={"kind": "Standby", "seconds": 0.42}).endswith(" standby 0.4s -")
