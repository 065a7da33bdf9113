"""What clients get after an edit was rolled back."""

import pytest

from tests.support.gateway.cluster import AVAILABLE
from tests.support.gateway.objects import condition

pytestmark = pytest.mark.asyncio(loop_scope="session")

CAUSE = "Correct adapters[0].model"


async def test_a_rolled_back_adapter_is_not_listed_and_its_requests_fail_with_the_cause(
    endpoint, engine, http
):
    endpoint.put_pod(endpoint.pod())
    await endpoint.set_status("Loading", adapters=[{"name": "typo"}])
    (held,) = await endpoint.enqueue(http, 1, model="typo")

    conditions = [AVAILABLE, condition("Ready", "False", "RolledBack", CAUSE)]
    await endpoint.set_status("Ready", conditions, {"rollback": {"revision": "bad"}})
    base_url = f"/models/{endpoint.name}"
    responses = [
        await held,
        await endpoint.ask(http, model="typo"),
        await http.post(f"{base_url}/v1/completions", json={"model": "typo"}),
        await http.post(f"{base_url}/generate", json={"inputs": "a", "parameters": {"adapter_id": "typo"}}),
        await http.get("/models/typo/health"),
        await http.get("/v1/models/typo"),
    ]
    assert [each.status_code for each in responses] == [503] * 5 + [404]
    assert all(CAUSE in each.text for each in responses)
    assert engine.calls == []
    for path in ("/v1/models", f"{base_url}/v1/models"):
        assert "typo" not in (await http.get(path)).text
    assert (await endpoint.ask(http)).status_code == 200
