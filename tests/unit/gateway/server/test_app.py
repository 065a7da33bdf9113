"""The order in which the gateway starts."""

from unittest.mock import Mock

import httpx

from roundhouse.gateway.server import app
from roundhouse.ops_server import Address


async def test_the_gateway_is_not_ready_before_its_public_port_is_open(monkeypatch):
    listen, addresses, statuses = app.listen, [], []

    async def probe():
        async with httpx.AsyncClient(trust_env=False) as http:
            statuses.append((await http.get(f"http://{addresses[0]}/readyz")).status_code)

    async def probe_and_listen(stack, runner, address):
        if addresses:
            await probe()
        addresses.append(await listen(stack, runner, address))
        return addresses[-1]

    monkeypatch.setattr(app, "listen", probe_and_listen)
    any_port = Address("127.0.0.1", 0)
    limits = {"max_body_bytes": 1, "body_budget_bytes": 1, "max_held_requests": 1, "max_connections": 1}
    options = app.GatewayOptions(any_port, any_port, **limits, drain_seconds=1)
    source = Mock(is_synced=True, keys={}, table=Mock(endpoints={}))
    async with app.serve(source, options):
        await probe()
    assert statuses == [503, 200]
