"""What `run` creates and waits for, and which log `logs` picks."""

from contextlib import asynccontextmanager

import pytest

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import ROLE_LABEL
from roundhouse.cli.commands.logs.select import Wanted, pods_for, runs_of, why_no_log
from roundhouse.cli.commands.logs.stream import plain
from roundhouse.cli.commands.run import wait as starting
from roundhouse.cli.commands.run.spec import Wish, accelerator_for, check_reusable, draft
from roundhouse.kube.client import ApiError, Client

RUNNING, WAITING = {"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}


def node(resource, devices, **spec):
    status = {"allocatable": {resource: str(devices)}, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": resource}, "spec": spec, "status": status}


def endpoint(phase=None, reason=None, generation=1, **spec):
    ready = {
        "type": "Ready",
        "status": str(phase in ("Ready", "Sleeping")),
        "reason": reason,
        "message": "why",
    }
    return {
        "metadata": {"name": "m", "namespace": "lab", "generation": generation},
        "spec": {"engine": "vllm", "model": "org/m"} | spec,
        "status": {"observedGeneration": 1, "phase": phase, "conditions": [ready]} if phase else {},
    }


def ended(code):
    return {"terminated": {"exitCode": code}}


def pod(name, state=RUNNING, *, ready=False, before=None, role="head", fetch=None):
    engine = {"name": "engine", "state": state, "lastState": before or {}, "ready": ready}
    return {
        "metadata": {"name": name, "labels": {ROLE_LABEL: role}},
        "spec": {"containers": [{"name": "engine"}], "initContainers": [{"name": "fetch"}] if fetch else []},
        "status": {
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [engine],
            "initContainerStatuses": [{"name": "fetch", "state": fetch}] if fetch else [],
        },
    }


@pytest.mark.parametrize(
    ("model", "name", "engine"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "llama-3-1-8b-instruct", "vllm"),
        ("org/Qwen3-GGUF", "qwen3", "llamacpp"),
        ("org/qwen:Q8_0", "qwen", "llamacpp"),
        ("pvc://models/Smol.GGUF", "smol", "llamacpp"),
        ("pvc://models/smol", "smol", "vllm"),
        ("ollama://llama3.2:1b", "llama3-2-1b", "ollama"),
    ],
)
def test_the_name_and_engine_follow_the_model(model, name, engine):
    made = draft(Wish.of(model), "lab", [])
    assert made["metadata"] == {"name": name, "namespace": "lab"}
    assert (made["spec"]["engine"], made["spec"]["model"]) == (engine, model)
    assert ("env" in made["spec"]) == (engine == "vllm")


def test_the_accelerator_is_one_that_the_pod_could_get():
    own_taint = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
    nodes = [node("nvidia.com/gpu", 2, taints=own_taint), node("habana.ai/gaudi", 8)]
    assert accelerator_for("vllm", nodes) == "gaudi"
    assert accelerator_for("llamacpp", nodes) == "nvidia"
    assert accelerator_for("vllm", [node("amd.com/gpu", 1, unschedulable=True)]) == "cpu"
    assert accelerator_for("vllm", [node("amd.com/gpu", 1, taints=own_taint)]) == "cpu"
    with pytest.raises(InputError, match="no open node offers 4"):
        accelerator_for("llamacpp", nodes, 4)
    guessed = draft(Wish.of("org/m-GGUF", count=2), "lab", nodes)
    assert guessed["spec"]["accelerator"] == {"type": "nvidia", "count": 2}
    assert "accelerator" not in draft(Wish.of("org/m", pool="lab"), "lab", nodes)["spec"]
    assert draft(Wish.of("org/m", accelerator="mig"), "lab", nodes)["spec"]["accelerator"] == {"type": "mig"}


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("./m.gguf", {}, "cannot read this machine's files"),
        ("llama3.2:1b", {}, "write ollama://llama3.2:1b"),
        ("org/m", {"count": 2, "pool": "lab"}, "needs --accelerator"),
        ("a b", {}, "MODEL: must be"),
        ("org/m", {"engine": "vlm"}, "vllm"),
        ("org/m", {"name": "Big Name"}, "metadata.name"),
        ("org/m", {"idle_timeout": "5"}, "idleTimeout"),
        ("org/m", {"credentials": "hf_" + "a" * 30}, "not the token itself"),
        ("pvc://models/m.gguf", {"engine": "vllm"}, "would not start"),
    ],
)
def test_bad_input_creates_nothing(model, flags, words):
    with pytest.raises(InputError, match=words):
        draft(Wish.of(model, **flags), "lab", [])


def test_an_endpoint_is_reused_only_if_it_is_what_was_asked_for():
    check_reusable(endpoint(), Wish.of("hf://org/m", engine="vLLM", accelerator="cpu"))
    with pytest.raises(InputError, match="serves org/m: give another --name"):
        check_reusable(endpoint(), Wish.of("other/m"))
    with pytest.raises(InputError, match="maxModelLen unset, not 512"):
        check_reusable(endpoint(), Wish.of("org/m", max_model_len=512))


@pytest.fixture
def start(monkeypatch):
    """Runs `start` against an API server that gives these answers in turn."""

    async def run(*answers, patience=60):
        turns = iter(answers)

        class Scripted(Client):
            async def call(self, *_, **__):
                if isinstance(answer := next(turns), ApiError):
                    raise answer
                return answer

        @asynccontextmanager
        async def logged_in(_):
            yield Scripted(None)

        monkeypatch.setattr(starting, "logged_in", logged_in)
        monkeypatch.setattr(starting, "POLL_SECONDS", 0)
        return await starting.start(Wish.of("org/m"), "lab", None, patience)

    return run


async def test_each_step_is_shown_once_and_waits_are_sat_out(start, capsys):
    stale, loading = endpoint("Failed", "Old", generation=2), endpoint("Loading", "Loading")
    steps = [stale, endpoint("Pending", "InsufficientDevices"), ApiError(0, "away"), loading, loading]
    assert await start(ApiError(404, ""), {"items": []}, {}, *steps, endpoint("Ready", "Serving")) == "m@lab"
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Created m@lab: vllm on cpu"
    assert [line[10:] for line in lines[2:-1]] == ["InsufficientDevices: why", "away", "Loading: why"]


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([endpoint(), endpoint("Failed", "ModelNotFound")], "does not serve: ModelNotFound: why"),
        ([endpoint(), endpoint("Stopped", "Stopped")], "does not serve: Stopped"),
        ([endpoint(), endpoint("Loading", "RolledBack")], "does not serve: RolledBack"),
        ([endpoint(), endpoint("Loading", "Loading")], "keeps trying: Loading: why"),
        ([endpoint(), ApiError(404, "")], "was deleted"),
        ([ApiError(404, ""), ApiError(403, "")], "give --accelerator"),
        ([ApiError(404, ""), {"items": []}, ApiError(404, "404 page not found")], "install Roundhouse"),
        ([ApiError(404, ""), {"items": []}, ApiError(404, 'namespaces "lab" not found')], "no namespace lab"),
    ],
)
async def test_run_stops_with_the_cause(start, answers, words):
    with pytest.raises(RoundhouseError, match=words):
        await start(*answers, patience=0)


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod("a", WAITING, fetch=RUNNING)], ("a", "fetch", False)),
        ([pod("a", fetch=ended(0))], ("a", "engine", False)),
        ([pod("a", WAITING, before=ended(1))], ("a", "engine", True)),
        ([pod("a", before=ended(1))], ("a", "engine", True)),
        ([pod("a", ended(1), before=ended(1))], ("a", "engine", False)),
        ([pod("a", ready=True, before=ended(1))], ("a", "engine", False)),
        ([pod("a"), pod("b", ready=True)], ("a", "engine", False)),
        ([pod("a", ready=True), pod("w", role="worker")], ("a", "engine", False)),
        ([pod("z", ended(1)), pod("w", ended(137), role="worker")], ("w", "engine", False)),
        ([pod("a", ended(1)), pod("w", ended(143), role="worker")], ("a", "engine", False)),
        ([pod("job", role="fetch", fetch=ended(0))], ("job", "fetch", False)),
    ],
)
def test_the_log_that_says_most(pods, expected):
    (chosen,) = pods_for(pods, Wanted())
    run = runs_of(chosen, Wanted())[0]
    assert (run.pod, run.container, run.is_previous) == expected


def test_flags_overrule_the_choice():
    crashed, worker = pod("a", before=ended(1), fetch=ended(0)), pod("w", role="worker")
    assert [run.is_previous for run in runs_of(crashed, Wanted(previous=False))] == [False]
    assert [run.container for run in runs_of(crashed, Wanted(container="fetch"))] == ["fetch"]
    assert pods_for([crashed, worker], Wanted(workers=True)) == [worker]
    assert pods_for([crashed, worker], Wanted(pod="w")) == [worker]
    assert runs_of(worker, Wanted(previous=True)) == runs_of(pod("b", WAITING), Wanted()) == []
    assert why_no_log(pod("b", WAITING), Wanted()) == "engine in the pod b has not started (CrashLoopBackOff)"


def test_a_line_loses_its_colours_and_its_overwritten_parts():
    assert plain("10%\r\x1b[1;32m100%\x1b[0m\r") == "100%"
