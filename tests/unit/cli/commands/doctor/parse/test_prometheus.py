"""Counters in Prometheus' text format."""

from roundhouse.cli.commands.doctor.parse.prometheus import counter_increases


def test_counters_of_new_and_restarted_pods_begin_at_zero():
    def text(value):
        return f'# TYPE a counter\na{{model="m"}} {value}\na{{model="other"}} 100\nb{{model="m"}} NaN\n'

    before = {"old": text(5), "restarted": text(9)}
    after = {"old": text(7), "restarted": text(1), "new": text(4)}
    assert counter_increases(before, after, model="m") == {"a": 7}
