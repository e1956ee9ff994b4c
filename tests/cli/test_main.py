from importlib.metadata import version

import pytest

from gradward import ArtefactError, ConfigError, QuorumError, _cli
from gradward._cli.output import console


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        _cli.main(["--version"])
    assert capsys.readouterr().out == f"gradward {version('gradward')}\n"


@pytest.mark.parametrize(("kind", "code"), [(ConfigError, 2), (ArtefactError, 3), (QuorumError, 3)])
def test_an_error_is_one_plain_line_and_an_exit_code(kind, code, monkeypatch, capsys):
    def fail(**_):
        raise kind("no [/such] thing")

    monkeypatch.setattr(_cli, "app", fail)
    with pytest.raises(SystemExit, match=f"^{code}$"):
        _cli.main([])
    assert capsys.readouterr() == ("", "Error: no [/such] thing\n")


@pytest.mark.parametrize("arguments", [["dmeo"], ["demo", "--wrokers", "3"], ["demo", "--workers", "many"]])
def test_wrong_usage_exits_with_2(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        _cli.main(arguments)
    assert capsys.readouterr().out == ""


def test_the_console_prints_text_as_it_is(capsys):
    console().print("[/oops] [red]x :smile:")
    assert capsys.readouterr().out == "[/oops] [red]x :smile:\n"
