"""How often the gap filler lists a kind that kopf does not watch."""

from roundhouse.api.names import POOL_KIND
from roundhouse.controller.watch_gaps import GapFiller
from roundhouse.kube import kinds
from roundhouse.kube.informer import Informer
from tests.support.kube.api_server import ApiServer
from tests.support.kube.memory_client import MemoryClient
from tests.support.kube.virtual_time import VirtualTime


def test_a_missing_kind_is_looked_for_seldom_and_polled_once_it_is_installed():
    with VirtualTime() as time:
        server = ApiServer()
        missing_crd = server.refuse("list", POOL_KIND, 404)
        pools = Informer(MemoryClient(server, "operator"), kinds.POOL)
        time.loop.create_task(GapFiller("http://127.0.0.1", [pools]).run())

        time.advance(119)
        assert pools.synced.is_set()
        assert len(server.requests) == 1

        missing_crd.lift()
        time.advance(6)  # the lists are at 120, 122 and 124 seconds
        assert len(server.requests) == 4
