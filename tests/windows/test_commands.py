"""Printed commands, as each shell needs them."""

import pytest

from cudatriage import shell, triage

WORDS = ("python", "C:\\my jobs\\a.py", "--lr=1e-3", "--tag", "it's $5 & 10%", "")


def use(monkeypatch, name):
    monkeypatch.setattr(shell, "users_shell", lambda: name)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("cmd", 'python "C:\\my jobs\\a.py" --lr=1e-3 --tag ^"it\'s $5 ^& 10^%^" ""'),
        ("powershell", "python 'C:\\my jobs\\a.py' --lr=1e-3 --tag 'it''s $5 & 10%' ''"),
    ],
)
def test_arguments_stay_text(monkeypatch, name, line):
    use(monkeypatch, name)
    assert shell.join(WORDS) == line


@pytest.mark.parametrize(
    ("name", "line"),
    [("cmd", "set A=C:\\R^&D"), ("powershell", "$env:A = 'C:\\R&D';")],
)
def test_a_variable_is_set(monkeypatch, name, line):
    use(monkeypatch, name)
    assert shell.set_variable("A", "C:\\R&D") == line


def test_a_check_sets_its_variable_for_one_command_and_python_is_left_alone(monkeypatch):
    use(monkeypatch, "cmd")
    log = "unknown:0: unknown: block: [0,0,0], thread: [0,0,0] Assertion `assertion error` failed."
    check = triage(log).events[0].causes[0].check
    assert check.startswith('cmd /c "set TORCHDYNAMO_DISABLE=1&& YOUR_COMMAND"  & rem raises')
    assert shell.from_posix("print(x)  # N=1 here") == "print(x)  # N=1 here"


def test_a_windows_path_in_an_echoed_command_keeps_its_backslashes():
    log = "$ python src\\train.py --data C:\\sets\\a\nIndexError: Target 7 is out of bounds."
    assert triage(log).command == ("python", "src\\train.py", "--data", "C:\\sets\\a")
