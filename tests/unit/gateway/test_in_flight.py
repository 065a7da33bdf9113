from dataclasses import dataclass

from roundhouse.gateway.in_flight import InFlight


@dataclass(eq=False)
class Request:
    endpoint_name: str = ""


def test_slots_are_counted_by_backend_and_by_endpoint_and_leave_nothing_behind():
    in_flight = InFlight()
    slots = [("chat@a", "pod-1"), ("chat@a", "pod-1"), ("chat@a", "pod-2"), ("code@a", "pod-3")]
    for slot in slots:
        in_flight.take_slot(*slot)
    assert [in_flight.slots_on_backend(f"pod-{number}") for number in (1, 2, 3, 4)] == [2, 1, 1, 0]
    assert [in_flight.slots_on_endpoint(name) for name in ("chat@a", "code@a", "other@a")] == [3, 1, 0]
    for slot in slots:
        in_flight.release_slot(*slot)
    assert vars(in_flight) == vars(InFlight())


def test_an_open_request_counts_for_the_endpoint_that_it_is_trying():
    in_flight = InFlight()
    request = Request()
    in_flight.open_request(request)
    assert (in_flight.open_request_count, in_flight.open_requests_by_endpoint()) == (1, {})
    for name in ("chat@a", "fallback@a"):
        request.endpoint_name = name
        assert in_flight.open_requests_by_endpoint() == {name: 1}
    in_flight.close_request(request)
    assert (in_flight.open_request_count, in_flight.open_requests_by_endpoint()) == (0, {})
