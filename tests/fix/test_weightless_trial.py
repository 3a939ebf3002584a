"""A scan without real weights never shows that the step that failed has passed."""

import dataclasses

from cudatriage.diagnosis.fixes.trial_verdicts import judge_scan
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.report import ProposedChange, Report, from_plain
from tests.scan.jobs import scan


def test_a_clean_scan_holds_only_with_real_weights(tmp_path):
    source = """
        net = nn.Linear(2, 3)
        for y in DataLoader([0, 1, 2] * 8, 4): F.cross_entropy(net(torch.ones(4, 2)), y)
    """
    trial = from_plain(Report, scan(tmp_path, source, "--weights", "none")[1])
    check = trial.audit.loaders[0].checks[0]
    change, before = ProposedChange("set-limit", "raise it"), Pinpoint(op=check.op, site=check.site)

    def result(**changes):
        audit = dataclasses.replace(trial.audit, **changes)
        return judge_scan(change, before, dataclasses.replace(trial, audit=audit)).result

    assert (result(), result(loaders=())) == ("unproven", "unproven")
    assert (result(real_weights=True), result(real_weights=True, loaders=())) == ("held", "held")
