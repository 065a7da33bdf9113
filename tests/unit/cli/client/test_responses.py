"""How a server's failures are reported."""

import httpx
import pytest

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.client.errors import UnknownModelError
from roundhouse.cli.client.models import Listing
from roundhouse.cli.client.responses import json_or_raise


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (404, "model_not_found", UnknownModelError, "the cause"),
        (400, "model_ambiguous", InputError, "the cause"),
        (404, "route_not_found", RoundhouseError, "upgrade"),
        (401, "invalid_api_key", RoundhouseError, "ROUNDHOUSE_API_KEY.*the cause"),
        (503, "model_failed", RoundhouseError, "the cause"),
    ],
)
def test_the_gateways_errors(status, code, kind, words):
    with pytest.raises(RoundhouseError, match=words) as error:
        json_or_raise(httpx.Response(status, json={"error": {"code": code, "message": "the cause"}}))
    assert error.type is kind


@pytest.mark.parametrize("body", ["<html>Sign in</html>", "[]", '{"data": []}'])
def test_another_servers_response(body):
    with pytest.raises(RoundhouseError, match="not a gateway's"):
        Listing.parse(json_or_raise(httpx.Response(200, text=body)))
