from roundhouse.engines.scripts import load_script


def test_a_script_loses_its_lint_directives_and_nothing_else(tmp_path, monkeypatch):
    package = tmp_path / "package_with_a_script"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "start.sh").write_text(
        "#!/bin/sh\n# shellcheck shell=sh\n# Says é.\n\n    # shellcheck disable=SC2016 # why\necho '$é'\n",
        encoding="utf-8",
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load_script(package.name, "start.sh") == "#!/bin/sh\n# Says é.\n\necho '$é'\n"
