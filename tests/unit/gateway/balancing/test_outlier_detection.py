import pytest

from roundhouse.gateway.balancing.outlier_detection import OutlierDetector
from roundhouse.gateway.discovery.table import Backend

BACKENDS = [Backend(f"pod-{number}", "", "vllm", "m") for number in range(5)]


def test_a_failing_backend_is_ejected_for_longer_each_time_until_it_succeeds():
    now = 0
    detector = OutlierDetector(clock=lambda: now)
    first, *others = BACKENDS
    assert [detector.record_failure(first, has_responded=True) for _ in range(4)] == [0, 0, 5, 0]
    for seconds in (5, 10, 20):
        now += seconds - 1
        assert detector.without_ejected(BACKENDS) == others
        now += 1
        assert detector.without_ejected(BACKENDS) == BACKENDS
        assert detector.record_failure(first, has_responded=True)
    detector.record_success(first)
    assert detector.without_ejected(BACKENDS) == BACKENDS


@pytest.mark.parametrize(("failing", "has_responded", "left"), [(4, True, 5), (4, False, 1), (5, False, 5)])
def test_bad_requests_cannot_eject_most_backends_and_nothing_ejects_all(failing, has_responded, left):
    detector = OutlierDetector()
    for backend in BACKENDS[:failing] * 3:
        detector.record_failure(backend, has_responded=has_responded)
    assert len(detector.without_ejected(BACKENDS)) == left


def test_a_stalled_backend_gets_one_request_in_each_period_until_it_succeeds():
    now = 0
    detector = OutlierDetector(clock=lambda: now)
    first, *others = BACKENDS
    assert [detector.record_abandoned(first) for _ in range(3)] == [0, 0, 5]
    for seconds, next_seconds in ((5, 10), (10, 20), (20, 40), (40, 60), (60, 60)):
        assert (detector.without_ejected(BACKENDS), detector.are_all_stalled([first])) == (others, True)
        now += seconds
        assert (detector.without_ejected(BACKENDS), detector.are_all_stalled([first])) == (BACKENDS, False)
        assert detector.record_trial(first) == next_seconds
    detector.record_success(first)
    assert (detector.record_trial(first), detector.without_ejected(BACKENDS)) == (0, BACKENDS)


def test_impatient_clients_cannot_eject_most_backends():
    detector = OutlierDetector()
    for backend in BACKENDS[:4] * 3:
        detector.record_abandoned(backend)
    assert detector.without_ejected(BACKENDS) == BACKENDS
