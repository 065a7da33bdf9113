"""How findings are printed."""

from roundhouse.cli.commands.doctor.findings import Check, format_finding, warning


def test_words_from_the_cluster_stay_text():
    text = format_finding(warning(Check.ENDPOINT, "a\x1b[2J\nok b", "c\rd"))
    assert [line.split() for line in text.split("\n")] == [
        ["warning", "endpoint", "a", "[2J", "ok", "b"],
        ["try:", "c", "d"],
    ]
