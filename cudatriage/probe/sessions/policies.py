"""The three things that can be done about a violation: raise, record or replace.

`guard()` raises. `run` records and then raises. `run --keep-going` and `scan` note each bad
element, and replace all that they can.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import Violation
from ..device_assert import DeviceAssertError, IndexDeviceAssertError
from ..explain.investigation import Investigation
from ..protocol.records import Finding, SurveyedFinding, to_json

_RAISE_INDEX_ERROR = ("class-target", "index-select", "tensor-index")


class RaisePolicy:
    def __init__(
        self, investigate: Callable[[Violation], Investigation], host_errors: bool = False
    ) -> None:
        """With `host_errors`, a bad index into host tensors is an IndexError too, as in torch."""
        self._investigate, self._host_errors = investigate, host_errors

    def investigates(self, requirement: Requirement) -> bool:
        return True

    def handle(self, violation: Violation) -> NoReturn:
        work = self._investigate(violation)
        finding = work.finding()
        is_index = (
            self._host_errors and violation.call.on_host and finding.family in _RAISE_INDEX_ERROR
        )
        kind = IndexDeviceAssertError if is_index else DeviceAssertError
        raise kind(finding.message, json.loads(to_json(finding)), work)


class RecordPolicy:
    """Writes down the first violation, with a capsule, and lets the op through.

    Only the first, because a job that swallows the error meets it again and again.
    """

    def __init__(
        self,
        investigate: Callable[[Violation, str | None], Investigation],
        write: Callable[[Finding], None],
        capsules: str | None,
    ) -> None:
        self._investigate, self._write, self._capsules = investigate, write, capsules
        self.investigates_next = True  # until a finding is written
        self.takes_census = True

    def investigates(self, requirement: Requirement) -> bool:
        return self.investigates_next

    def handle(self, violation: Violation) -> None:
        if self.investigates(violation.requirement):
            self.record(violation)

    def record(self, violation: Violation, fatal: bool = False) -> Investigation:
        """Investigate, and write the finding if it is the first or is `fatal` to an audit."""
        is_first, self.investigates_next = self.investigates_next, False
        work = self._investigate(violation, self._capsules if is_first else None)
        work.facts.fatal = fatal
        if is_first:
            self.write_in_stages(work)
        elif fatal:
            self._write(work.finding())
        return work

    def write_in_stages(self, work: Investigation) -> None:
        """Write the finding, and again once the job's data code, which may hang, has been run."""
        self.investigates_next = False
        self._write(dataclasses.replace(work.finding(), unfinished=True))
        work.find_source()
        if self.takes_census:
            work.take_census()
        self._write(SurveyedFinding(**vars(work.finding())))


class ReplacePolicy:
    """Notes the bad elements and puts harmless ones in their place, while that means anything."""

    def note_violation(self, violation: Violation) -> None:
        raise NotImplementedError

    def investigate_last(self, violation: Violation) -> Investigation:
        """Look into a violation past which the job cannot go on."""
        raise NotImplementedError

    def obstacle(self, requirement: Requirement) -> str | None:
        """Why going on would mean nothing, if it would."""
        has_stand_in = requirement.stand_in is not None
        return None if has_stand_in else "no harmless value can stand in for this one"

    def handle(self, violation: Violation) -> Tensor:
        need = violation.requirement
        if self.obstacle(need) or need.stand_in is None:
            RaisePolicy(self.investigate_last).handle(violation)
        # In backward the forward op's bad index comes round again.
        if torch_compat.backward_pass_id() == -1:
            self.note_violation(violation)
        return need.tensor.masked_fill(need.bad, need.stand_in)
