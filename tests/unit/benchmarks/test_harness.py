from functools import partial

from benchmarks.harness import Sample, interleaved, ratio


async def test_trials_take_turns_at_going_first():
    order = []

    async def trial(name):
        order.append(name)
        return len(order)

    ours, peer = await interleaved({name: partial(trial, name) for name in "ab"}, rounds=3)
    assert "".join(order) == "abbaab"
    assert (ours.values, peer.values) == ([1, 4, 5], [2, 3, 6])


def test_a_ratio_is_of_medians_and_can_miss():
    ours, peer = Sample("ours", [3, 100, 2]), Sample("peer", [2, 2, 1])
    assert str(ours) == "ours: 3.00 s (2.00 to 100.00, n=3)"
    assert str(ratio(ours, peer, at_most=1.15)) == "ours / peer: 1.50 (target: at most 1.15, MISSED)"
    assert not ratio(ours, peer, at_most=1.5).missed
    assert not ratio(ours, peer).missed
