"""Which connections a crowded gateway closes, on virtual time."""

from unittest.mock import Mock

from roundhouse.gateway.in_flight import InFlight
from roundhouse.gateway.server.idle_connections import ConnectionReaper
from tests.support.kube.virtual_time import VirtualTime


def test_a_connection_is_idle_only_after_a_whole_interval_without_a_request():
    connection = Mock(**{"transport.get_write_buffer_size.return_value": 0})
    request, in_flight = Mock(connection=connection), InFlight()
    reaper = ConnectionReaper(60, in_flight)
    with VirtualTime() as time:
        time.loop.create_task(reaper.run(Mock(connections=[connection], is_crowded=True)))
        reaper.recently_used.add(connection)
        in_flight.open_request(request)
        time.advance(3.5)
        in_flight.close_request(request)  # A small response is written only after this.
        time.advance(1)
        assert not connection.force_close.called
        time.advance(1)
        assert connection.force_close.called
