"""How the console's files are served. tests/integration/console drives the page."""

import re
from posixpath import dirname

import pytest

LINKS = re.compile(r'(?:href=|src=|from )"([^"]+)"')


async def test_the_page_and_all_that_it_names_need_no_key(gateway):
    types, pending = {}, ["/"]
    async with gateway.http() as http:
        while pending:
            response = await http.get(path := pending.pop())
            assert response.status_code == 200, path
            policy = response.headers["Content-Security-Policy"]
            assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
            assert not re.search("limping|org/chat", response.text)
            types[path] = response.headers["Content-Type"].partition(";")[0]
            folder = dirname(path).rstrip("/")
            linked = {f"{folder}/{link.removeprefix('./')}" for link in LINKS.findall(response.text)}
            pending += linked - {*types, *pending}

        unchanged = await http.get(path, headers={"If-None-Match": response.headers["ETag"]})
        assert (unchanged.status_code, unchanged.content) == (304, b"")
        assert (await http.head("/?from=bookmark")).status_code == 200
    assert set(types.values()) == {"text/html", "text/css", "text/javascript", "image/svg+xml"}
    await gateway.metric_reaches(1, "requests_total", route="/roundhouse/console", code="304")


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/"), ("POST", "/roundhouse/console/main.js"), ("GET", "/roundhouse/console/..%2Fsite.py")],
)
async def test_nothing_else_is_let_through(gateway, method, path):
    async with gateway.http() as http:
        assert (await http.request(method, path)).status_code == 401


async def test_the_listing_names_the_key_and_a_routes_file_cannot_be_managed(http):
    listing = (await http.get("/roundhouse/v1/models")).json()
    assert (listing["key"], {each["manageable"] for each in listing["data"]}) == ("all", {False})
