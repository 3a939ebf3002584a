"""Adds up the bad samples that `--keep-going` or `scan` recorded, from all of a job's processes."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from cudatriage.probe.protocol.pinpoint import Bin, format_number
from cudatriage.probe.protocol.records import AuditIncrement
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, AuditGroup, AuditLoader

LISTED_PER_GROUP = 50
LOADING = "loading"
NO_LOADER = "no known loader"


def merged_loader(
    name: str, parts: Sequence[AuditIncrement]
) -> tuple[AuditLoader, list[BadSample]]:
    """Join one loader's records. Also gives the counts of samples that were met again.

    Each process numbers the checks in its own way, and several may find the same sample.
    """
    checks = list(max(parts, key=lambda part: len(part.checks)).checks)

    def renumbered(row: BadSample, own: list[FieldCheck]) -> BadSample:
        if row.check is None or checks[row.check] == own[row.check]:
            return row
        if own[row.check] not in checks:
            checks.append(own[row.check])
        return dataclasses.replace(row, check=checks.index(own[row.check]))

    found = [renumbered(row, part.checks) for part in parts for row in part.bad]
    repeats = [renumbered(row, part.checks) for part in parts for row in part.repeats]
    once = {(r.sample, r.check, r.value, r.error): r for r in found if r.sample is not None}
    numbered = sorted(once.values(), key=lambda row: row.sample or 0)
    loader = AuditLoader(
        name=name,
        dataset=parts[-1].dataset or None,
        samples=tuple(dict.fromkeys(row.sample or 0 for row in numbered)),
        size=parts[-1].size,
        checks=tuple(checks),
        bad=(*numbered, *(row for row in found if row.sample is None)),
    )
    return loader, repeats


def group_of(loader: AuditLoader, rows: Sequence[BadSample]) -> AuditGroup:
    """Sum up some of a loader's rows, which share a check."""
    check = None if rows[0].check is None else loader.checks[rows[0].check]
    listed = [row for row in rows if row.sample is not None][:LISTED_PER_GROUP]
    return AuditGroup(
        site=check.site if check else None,
        op=check.op if check else LOADING,
        value=rows[0].value if len({row.value for row in rows}) == 1 else None,
        count=sum(row.count for row in rows) or len(rows),
        samples=tuple(dict.fromkeys(row.sample or 0 for row in listed)),
        paths=tuple(row.source.files[0] for row in listed if row.source and row.source.files),
        dataset=None if loader.name == NO_LOADER else loader.name,
    )


def audit_of(
    loaders: Sequence[AuditLoader],
    groups: Sequence[AuditGroup],
    parts: Iterable[Iterable[AuditIncrement]],
    repeated: int = 0,
) -> Audit:
    """Total the loaders, each with its `parts`. `repeated` counts elements that were met again."""
    rows = [row for loader in loaders for row in loader.bad]
    sizes = [loader.size for loader in loaders if loader.name != NO_LOADER]
    return Audit(
        samples=tuple(sorted({sample for loader in loaders for sample in loader.samples})),
        dataset_size=sizes[0] if len(sizes) == 1 else None,
        violations=repeated + sum(row.count for row in rows),
        unattributed=sum(row.count for row in rows if row.sample is None),
        groups=tuple(groups),
        histogram=_worst_histogram(parts),
        loaders=tuple(loaders),
    )


def _worst_histogram(loaders: Iterable[Iterable[AuditIncrement]]) -> tuple[Bin, ...]:
    """The histogram of the check that met the most bad indices, or else of the first."""
    by_check: dict[object, collections.Counter[tuple[int, int, bool]]] = {}
    for number, parts in enumerate(loaders):
        for check, bins in (item for part in parts for item in part.histograms.items()):
            counts = by_check.setdefault((number, check), collections.Counter())
            counts.update({(low, high, bad): count for low, high, bad, count in bins})
    worst = max(
        by_check.values(),
        key=lambda bins: sum(count for (_, _, bad), count in bins.items() if bad),
        default=collections.Counter(),
    )
    return tuple(Bin(low, high, count, bad) for (low, high, bad), count in sorted(worst.items()))


def audit_totals(parts: Sequence[AuditIncrement]) -> Audit:
    """The audit of a `--keep-going` run, with a group for each line and value."""
    loaders, groups, repeated = [], [], 0
    for name in dict.fromkeys(part.name for part in parts if part.bad):
        loader, repeats = merged_loader(name or NO_LOADER, [p for p in parts if p.name == name])
        alike = collections.defaultdict(list)
        for row in (*loader.bad, *repeats):
            if row.check is not None:
                alike[loader.checks[row.check], row.value].append(row)
        loaders.append(loader)
        groups += [group_of(loader, rows) for rows in alike.values()]
        repeated += sum(row.count for row in repeats)
    audit = audit_of(loaders, sorted(groups, key=lambda group: -group.count), [parts], repeated)
    stopped = next((reason for part in parts for reason in part.left_out), None)
    summary = "; ".join(_clauses(audit, stopped)) + "."
    return dataclasses.replace(
        audit, summary=summary[0].upper() + summary[1:], complete=stopped is None
    )


def _clauses(audit: Audit, stopped: str | None) -> list[str]:
    clauses, samples = [], {each.name: each.samples for each in audit.loaders if each.samples}
    if len(samples) > 1:
        each = ", ".join(f"{len(found)} in the {dataset}" for dataset, found in samples.items())
        clauses.append(f"bad samples lie in several datasets ({each}): see the groups")
    elif audit.samples:
        count, of = len(audit.samples), f" of {audit.dataset_size}" if audit.dataset_size else ""
        clauses.append(f"{count}{of} samples {'is' if count == 1 else 'are'} bad")
    values = {group.value for group in audit.groups}
    if audit.samples and len(values) == 1 and None not in values and not audit.unattributed:
        holder = "file" if any(group.paths for group in audit.groups) else "sample"
        where = f"this {holder}" if len(audit.samples) == 1 else f"these {holder}s"
        clauses.append(f"{format_number(values.pop() or 0)} appeared only in {where}")
    if audit.unattributed:
        clauses.append(f"{audit.unattributed} bad elements could not be tied to one sample")
    if stopped:
        clauses.append(f"the audit stopped early because {stopped}")
    return clauses or ["no op met a bad value"]
