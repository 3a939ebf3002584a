"""The error that is raised in place of launching a kernel that would assert."""

from __future__ import annotations

from typing import Any


class DeviceAssertError(RuntimeError):
    """An op was stopped before its kernel could trip a device-side assert.

    Nothing was launched, so the device is still usable.
    """

    pinpoint: dict[str, Any]
    """The fields of a JSON report's `pinpoint`: `op`, `index`, `value`, `limit`, `site`..."""
    finding: dict[str, Any]
    """All that was observed, for cudatriage's own front ends."""

    def __init__(
        self, message: str, finding: dict[str, Any] | None = None, investigation: Any = None
    ) -> None:
        # A loader rebuilds a worker's exception from its message alone.
        super().__init__(message)
        self.finding = finding or {}
        self.investigation = investigation  # it holds the job's objects, so it dies with the error
        self.pinpoint = self.finding.get("pinpoint", {})

    def __reduce__(self) -> tuple[Any, ...]:
        # The probe's copy in a run folder cannot be imported where a Ray driver unpickles this.
        if type(self).__module__.startswith("cudatriage."):
            return type(self), (str(self), self.finding)
        return IndexError if isinstance(self, IndexError) else RuntimeError, (str(self),)


class IndexDeviceAssertError(DeviceAssertError, IndexError):
    """For a bad index into a host tensor, where torch itself raises IndexError."""


def stopped_op(error: BaseException | None) -> DeviceAssertError | None:
    """The DeviceAssertError that `error` is, or that a framework has wrapped in it."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if isinstance(error, DeviceAssertError) and error.finding:
            return error
        seen.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def hide_probe_frames(error: BaseException) -> None:
    """End the traceback at the op that was called, as torch's own errors do."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        if entry.tb_next.tb_frame.f_globals.get("__name__", "").startswith(
            ("cudatriage.probe.", "_cudatriage_probe.")
        ):
            entry.tb_next = entry.tb_next.tb_next
        else:
            entry = entry.tb_next
