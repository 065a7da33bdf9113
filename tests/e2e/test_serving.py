"""Real engines answer the official client through the gateway."""

import httpx
import openai
import pytest

from hack import cluster, models
from hack.process import wait_until
from tests.support.cluster.namespace import QUESTION

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def check_answers(client, name):
    assert name in [model.id for model in client.models.list()]
    asked = {"model": name, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    whole = client.chat.completions.create(**asked)
    assert "Paris" in whole.choices[0].message.content
    assert whole.usage.completion_tokens > 0

    chunks = [
        chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True) if chunk.choices
    ]
    assert len(chunks) > 3
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].finish_reason == "stop"

    completion = client.completions.create(model=name, prompt="One, two, three,", temperature=0, max_tokens=4)
    assert "four" in completion.choices[0].text


def test_llamacpp_answers(space, client, admin_key):
    space.serve("small", aliases=["gpt-4o"])
    check_answers(client, "small")
    assert "Paris" in space.ask(client, "gpt-4o")

    with pytest.raises(openai.NotFoundError, match="small"):
        space.ask(client, "large")
    keyless = httpx.post(
        f"{cluster.GATEWAY_URL}/v1/chat/completions",
        json={"model": "small", "messages": QUESTION},
        trust_env=False,
    )
    assert (keyless.status_code, keyless.json()["error"]["type"]) == (401, "authentication_error")

    status = space.status("small")
    base_url = cluster.GATEWAY_URL + httpx.URL(status["url"]).path
    with openai.OpenAI(base_url=base_url, api_key=admin_key) as own:
        answer = own.chat.completions.create(model="any", messages=QUESTION, temperature=0, max_tokens=16)
    assert "Paris" in answer.choices[0].message.content

    heading, row = (line.split() for line in space.kubectl("get", "ie").splitlines())
    assert heading == ["NAME", "ENGINE", "MODEL", "ACCELERATOR", "READY", "PHASE", "REASON", "AGE"]
    assert row[:-1] == [
        "small",
        "llamacpp",
        f"pvc://models/{models.GGUF_F32}",
        "cpu",
        "1",
        "Ready",
        "Serving",
    ]
    assert {"Scheduling", "Serving"} <= {event["reason"] for event in space.events("small")}


def test_a_key_reaches_only_its_namespace(space, client):
    space.serve("private")
    secret = ("secret", "generic", space.name, "--namespace=roundhouse-system")
    space.kubectl("create", *secret, "--from-literal=key=team-key", "--from-literal=namespaces=elsewhere")
    try:
        space.kubectl("label", secret[0], *secret[2:], "roundhouse.dev/api-key=true")
        team = client.with_options(api_key="team-key")

        def is_accepted():
            try:
                return all(team.models.list().data == [] for _ in range(6))
            except openai.AuthenticationError:
                return False

        wait_until(is_accepted, "the key to be accepted", 30)
        with pytest.raises(openai.NotFoundError):
            space.ask(team, "private")
    finally:
        space.kubectl("delete", secret[0], *secret[2:])
