"""The soak of `make soak`, at its smallest size."""

import pytest

from benchmarks.soak.judge.verdict import judge, report
from benchmarks.soak.run import run_soak
from benchmarks.soak.sizes import SMALL


@pytest.mark.disruptive
def test_kills_and_freezes_lose_only_the_requests_that_they_hit(pretend_gpus):
    checks = judge(run_soak(SMALL), SMALL)
    print(report(checks))
    assert not any(check.problems for check in checks), report(checks)
