"""The hooks that `pytest --cudatriage` switches on."""

import importlib.util
from collections.abc import Generator

import pytest

import cudatriage
from cudatriage import views
from cudatriage.integrations.caught import device_is_dead, report_of, stopped_op
from cudatriage.probe.device_assert import hide_probe_frames


class GuardedTests:
    def __init__(self) -> None:
        if importlib.util.find_spec("torch") is None:
            raise pytest.UsageError("--cudatriage needs PyTorch, which is not installed here")

    # Not around collection: a conftest or test module may have to come before `import torch`.
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with cudatriage.guard():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = stopped_op(call.excinfo.value) if call.excinfo else None
        if error is not None:
            hide_probe_frames(error)
        outcome = yield
        if outcome.failed and error is not None:
            outcome.sections.append(("cudatriage", views.render(report_of(error), "text")))
        if call.when == "teardown" and device_is_dead():
            item.session.shouldfail = (
                f"the device died during {item.nodeid}, in a kernel that cudatriage has no check "
                "for, so later tests could only fail; run that test under `cudatriage run`"
            )
        return outcome
