"""An argument or variable that Linux would refuse is refused before any pod is made."""

import pytest

from roundhouse.api.errors import SpecError
from tests.support.specs.rendering import Built, env

LONGEST = "x" * 131_071
HALF = "x" * 70_000


def on_container(name, **fields):
    return {"spec": {"containers": [{"name": name, **fields}]}}


TOO_LONG = {
    "argument": ({"args": ["--note", LONGEST + "x"]}, "the value of --note in the container engine"),
    "joined argument": ({"args": [f"--note={LONGEST}"]}, "the value of --note"),
    "few letters of many bytes": ({"args": ["--note", "é" * 70_000]}, "140,000 bytes"),
    "expanded argument": ({"env": env(A=HALF), "args": ["--note", f"$(A){HALF}"]}, "140,000 bytes"),
    "variable with its name": ({"env": env(A=LONGEST[1:])}, "the variable A"),
    "ConfigMap": (
        {"envFrom": [{"configMapRef": {"name": "map"}}], "config_maps": {"map": {"A": LONGEST}}},
        "the variable A",
    ),
    "sidecar": (
        {"podTemplate": on_container("side", image="a", command=["echo", LONGEST + "x"])},
        "an argument in the container side",
    ),
    "worker": (
        {"workers": [{"name": "w", "podTemplate": on_container("engine", env=env(A=LONGEST))}]},
        "the variable A",
    ),
}


@pytest.mark.parametrize("case", TOO_LONG)
def test_what_is_too_long_is_named_but_not_quoted(case):
    spec, words = TOO_LONG[case]
    with pytest.raises(SpecError, match=words) as raised:
        Built(**spec)
    assert (raised.value.reason, "xxx" in str(raised.value)) == ("InvalidSetting", False)


def test_the_longest_argument_and_variable_pass():
    built = Built(args=["--note", LONGEST], env=env(A=LONGEST[2:]))
    assert (built.flag("--note"), built.env["A"]) == (LONGEST, LONGEST[2:])
