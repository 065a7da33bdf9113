"""Each test changes one thing in a run that passes, and looks at which checks then fail."""

import pytest
from msgspec.structs import replace

from benchmarks.soak.judge.check import Check
from benchmarks.soak.judge.requests import was_hit
from benchmarks.soak.judge.verdict import judge, report
from benchmarks.soak.records import (
    REAL,
    SCRIPTED,
    Fault,
    Generation,
    LoggedRequest,
    MemorySample,
    Process,
    Request,
    Run,
    Target,
    Tokens,
)
from benchmarks.soak.sizes import FULL, SMALL, Size

SIZE = Size(
    steps=(),
    calm_seconds=0,
    scripted_per_second=1,
    min_requests=3,
    min_resumes=1,
    memory_of=(Target.GATEWAY, Target.OPERATOR),
)
GATEWAY, ENGINE, OTHER = "10.0.0.1", "10.0.0.2", "10.0.0.3"
TOKENS = Tokens(7, 5)


def request(request_id, endpoint=SCRIPTED, **changes):
    usual = Request(id=request_id, endpoint=endpoint, gateway=GATEWAY, sent_at=98, ended_at=100.2)
    return replace(usual, **changes)


def line(request_id, endpoint=SCRIPTED, **changes):
    usual = {"gateway_container": "old", "engine": ENGINE, "arrived_at": 98, "begun_at": 99, "tokens": TOKENS}
    return LoggedRequest(id=request_id, endpoint=endpoint, **usual | changes)


def fault(target, address, thawed_at=None, pids=()):
    process = Process(target=target, name="pod", pids=pids, address=address)
    return Fault(process=process, began_at=100, hit_at=100.1, thawed_at=thawed_at)


def life(target, pid, megabytes_at=lambda _: 80, seconds=300):
    return [MemorySample(target=target, pid=pid, at=at, megabytes=megabytes_at(at)) for at in range(seconds)]


OPERATOR_LIFE = life(Target.OPERATOR, 2)
GOOD = Run(
    sent_count=3,
    requests=[request("a"), request("b", REAL), request("c", REAL)],
    access_log=[line("a"), line("b", REAL), line("c", REAL)],
    generations=[
        Generation(endpoint=SCRIPTED, tokens=TOKENS, request_id="a"),
        *[Generation(endpoint=REAL, tokens=TOKENS)] * 2,
    ],
    token_metrics={"new": Tokens()},
    memory=life(Target.GATEWAY, 1) + OPERATOR_LIFE,
    device_holders=["first", "second", "first"],
)


def problems(**changes):
    return [problem for check in judge(replace(GOOD, **changes), SIZE) for problem in check.problems]


def with_request(added, *lines):
    return {"sent_count": 4, "requests": [*GOOD.requests, added], "access_log": [*GOOD.access_log, *lines]}


def test_a_good_run_passes():
    assert problems() == []


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (with_request(request("d", problem="status 502"), line("d")), "was lost at first: status 502"),
        ({"sent_count": 4}, "4 requests were sent, but 3 have a result"),
        ({"sent_count": 2, "requests": GOOD.requests[:2]}, "only 2 of at least 3"),
        ({"faults": [fault(Target.SCRIPTED_ENGINE, ENGINE)]}, "broke no request"),
        ({"access_log": GOOD.access_log[1:]}, "a has 0 lines"),
        ({"access_log": [*GOOD.access_log, line("a")]}, "a has 2 lines"),
        (
            {"access_log": [line("a", tokens=Tokens(7, 4)), *GOOD.access_log[1:]]},
            "the gateway counted 7 + 4 tokens, and the engine counted 7 + 5 tokens",
        ),
        ({"access_log": [line("a", is_estimate=True), *GOOD.access_log[1:]]}, "the gateway estimated"),
        ({"access_log": [*GOOD.access_log[:2], line("c", REAL, tokens=Tokens(6, 5))]}, "c for real"),
        ({"generations": GOOD.generations[:2]}, "c for real"),
        ({"token_metrics": {"old": Tokens(21, 14)}}, "21 + 14 tokens in its metrics, and 21 + 15"),
        ({"token_metrics": {}}, "no gateway's metrics"),
        ({"device_holders": ["first", "first", "second", "third"]}, "resumed only 0"),
        ({"overbookings": ["second"]}, "second asked for more memory"),
        ({"memory": life(Target.GATEWAY, 1, lambda at: 80 + at / 50) + OPERATOR_LIFE}, "1.024 times that"),
        ({"memory": OPERATOR_LIFE}, "no gateway lived"),
        ({"memory": [*life(Target.GATEWAY, 3, seconds=9), *GOOD.memory]}, "gateway 3 ended 8 s into"),
    ],
)
def test_each_flaw_is_found(changes, problem):
    (found,) = problems(**changes)
    assert problem in found


def test_a_run_without_records_fails():
    passed = [check.claim for check in judge(Run(), SIZE) if not check.problems]
    assert passed == ["Requests leave a frozen engine within 15 s"]


ENGINE_KILL, GATEWAY_KILL = fault(Target.SCRIPTED_ENGINE, ENGINE), fault(Target.GATEWAY, GATEWAY)
ENGINE_FREEZE = fault(Target.SCRIPTED_ENGINE, ENGINE, thawed_at=150)


@pytest.mark.parametrize(
    ("lost", "logged", "cause"),
    [
        (request("d"), line("d"), ENGINE_KILL),
        (request("d", ended_at=145), line("d"), ENGINE_FREEZE),
        (request("d"), None, GATEWAY_KILL),
    ],
)
def test_a_request_that_had_begun_on_the_process_is_excused(lost, logged, cause):
    lines = [logged] if logged else []
    assert problems(**with_request(replace(lost, problem="cut"), *lines), faults=[cause]) == []


@pytest.mark.parametrize(
    ("lost", "logged", "cause"),
    [
        pytest.param(request("d"), line("d", engine=OTHER), ENGINE_KILL, id="on another replica"),
        pytest.param(request("d"), line("d", begun_at=None), ENGINE_KILL, id="not begun"),
        pytest.param(request("d"), None, ENGINE_KILL, id="on an unknown replica"),
        pytest.param(request("d", ended_at=109), line("d", begun_at=103), ENGINE_KILL, id="after a restart"),
        pytest.param(request("d", ended_at=99.9), line("d"), ENGINE_KILL, id="lost before the kill"),
        pytest.param(request("d", ended_at=151), line("d"), ENGINE_FREEZE, id="lost after the thaw"),
        pytest.param(request("d", gateway=OTHER), None, GATEWAY_KILL, id="on another gateway"),
        pytest.param(request("d", sent_at=100.15), None, GATEWAY_KILL, id="sent after the kill"),
        pytest.param(request("d"), line("d"), fault(Target.OPERATOR, ENGINE), id="beside the operator"),
    ],
)
def test_no_other_request_is_excused(lost, logged, cause):
    assert not was_hit(lost, logged, cause)


@pytest.mark.parametrize(("begun_at", "found"), [(110, []), (150, ["d waited 49.0 s"])])
def test_a_request_must_not_wait_for_the_thaw(begun_at, found):
    waited = line("d", arrived_at=101, begun_at=begun_at)
    result = problems(access_log=[*GOOD.access_log, waited], faults=[ENGINE_FREEZE])
    assert [problem.partition(" in the")[0] for problem in result] == found


@pytest.mark.parametrize(
    ("changes", "is_missed"),
    [({"ended_at": 99.9}, False), ({"ended_at": 98.5}, True), ({"gateway": OTHER}, True)],
)
def test_a_killed_gateway_may_lose_only_its_last_lines(changes, is_missed):
    requests = [*GOOD.requests, request("cut", problem="reset"), request("d", **changes)]
    found = problems(sent_count=5, requests=requests, faults=[GATEWAY_KILL])
    assert found == (["d has 0 lines in the access logs"] if is_missed else [])


def test_memory_may_grow_in_the_warm_up_and_in_a_process_that_is_soon_killed():
    warming = life(Target.GATEWAY, 1, lambda at: min(60 + at, 90))
    short = life(Target.OPERATOR, 3, lambda at: 60 + at, seconds=60)
    kill = fault(Target.OPERATOR, OTHER, pids=(3,))
    assert problems(memory=short + warming + OPERATOR_LIFE, faults=[kill]) == []


@pytest.mark.parametrize("size", [FULL, SMALL])
@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_each_size_kills_and_freezes_each_part(size, action):
    hit = {target for step in size.steps for target in getattr(step, action)}
    assert hit >= {Target.SCRIPTED_ENGINE, Target.GATEWAY, Target.OPERATOR, Target.API_SERVER}


def test_the_report_names_what_failed_and_shortens_a_long_list():
    lines = report([Check("Good", ["3 sent"], []), Check("Bad", [], ["lost"] * 20)]).splitlines()
    assert lines[:4] == ["passed: Good", "    3 sent", "FAILED: Bad", "  ! lost"]
    assert lines[-1] == "  ! and 5 more"
