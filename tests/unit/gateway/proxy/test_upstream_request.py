import json
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

from roundhouse.engines.traits import CHAT, COMPLETIONS, Traits
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.context import ProxiedRequest, RequestContext
from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.proxy.upstream_request import DEFAULT_MAX_TOKENS, build_upstream_request
from roundhouse.gateway.routes import ROUTES

BACKEND = Backend("a", "http://a", "any", "served")


def proxied_request(path, fields):
    context = RequestContext(make_mocked_request("POST", path), ROUTES[path], "id", {})
    upload = SimpleNamespace(body=parse_body(json.dumps(fields).encode()))
    return ProxiedRequest(context, ROUTES[path], path, upload)


@pytest.mark.parametrize(
    ("path", "given", "limit"),
    [
        (CHAT, {}, DEFAULT_MAX_TOKENS),
        (CHAT, {"max_tokens": None, "max_completion_tokens": None}, DEFAULT_MAX_TOKENS),
        (CHAT, {"max_tokens": 0}, 0),
        (CHAT, {"max_completion_tokens": 7}, None),
        (COMPLETIONS, {}, None),
    ],
)
def test_a_chat_without_a_limit_gets_one_where_the_default_is_short(path, given, limit):
    traits = Traits(frozenset({CHAT, COMPLETIONS}), has_low_default_max_tokens=True)
    sent = build_upstream_request(proxied_request(path, {"model": "chat", **given}), "", BACKEND, traits)
    fields = json.loads(b"".join(sent.body_pieces))
    assert (fields["model"], fields.get("max_tokens")) == ("served", limit)
