import gc
import signal

import pytest

from cudatriage.probe.protocol import debug_log
from tests.support import FRESH


def pytest_configure():
    """`nohup make test &` ignores these signals, and the jobs that tests start would too."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # a handler, unlike SIG_IGN, is not inherited


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that is imported now stays, so looking for garbage in it would only waste seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def fresh_processes(monkeypatch):
    """Start every command and job afresh, for a test of how processes start, signal or end."""
    monkeypatch.setenv(FRESH, "1")


@pytest.fixture(autouse=True)
def no_slip_in_the_probe(request):
    """The probe survives its own errors, so only its debug log shows one."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    homes = ("", "*/", ".cudatriage/*/") if folder else ()
    logs = (log for home in homes for log in folder.glob(f"{home}{debug_log.FILE_NAME}"))
    lines = (line for log in logs for line in log.read_text().splitlines())
    assert [line for line in lines if line.startswith(debug_log.UNEXPECTED)] == []
