"""Adds up the records of a `--keep-going` run, from all of its processes."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from cudatriage.probe.protocol.pinpoint import Bin, SampleSource, format_number
from cudatriage.probe.protocol.records import AuditEntry, AuditIncrement
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, AuditGroup, AuditLoader


def audit_totals(parts: Sequence[AuditIncrement]) -> Audit:
    samples: dict[str, set[int]] = collections.defaultdict(set)
    for part in parts:
        for dataset, indices in part.samples.items():
            samples[dataset].update(indices)
    sizes = {dataset: size for part in parts for dataset, size in part.sizes.items()}
    stopped = next((part.stopped for part in parts if part.stopped), None)
    groups = _groups(parts)
    audit = Audit(
        samples=tuple(sorted(set().union(*samples.values()))),
        dataset_size=next(iter(sizes.values())) if len(sizes) == 1 else None,
        violations=sum(group.count for group in groups),
        unattributed=sum(part.unattributed for part in parts),
        groups=groups,
        histogram=worst_histogram(part.histograms for part in parts),
        loaders=tuple(
            _with_rows(AuditLoader(name, name, tuple(sorted(found)), sizes.get(name)), parts)
            for name, found in samples.items()
        ),
        complete=stopped is None,
    )
    summary = "; ".join(_clauses(audit, samples, stopped)) + "."
    return dataclasses.replace(audit, summary=summary[0].upper() + summary[1:])


def _with_rows(loader: AuditLoader, parts: Sequence[AuditIncrement]) -> AuditLoader:
    """A row for each bad sample, with the first check that it failed."""
    entries = [each for part in parts for each in part.groups if each.dataset == loader.name]
    checks = list(dict.fromkeys(FieldCheck((), each.op, each.site) for each in entries))
    files = {i: SampleSource((path,)) for each in entries for i, path in each.listed if path}
    rows = {index: BadSample(index, source=files.get(index)) for index in loader.samples}
    for each in reversed(entries):
        check = checks.index(FieldCheck((), each.op, each.site))
        for index in each.first_seen:
            rows[index] = BadSample(index, check, each.value, source=files.get(index))
    return dataclasses.replace(loader, checks=tuple(checks), bad=tuple(rows.values()))


def _groups(parts: Sequence[AuditIncrement]) -> tuple[AuditGroup, ...]:
    pieces: dict[AuditEntry, list[AuditEntry]] = collections.defaultdict(list)
    for part in parts:
        for group in part.groups:
            pieces[dataclasses.replace(group, count=0, listed=(), first_seen=())].append(group)
    groups = []
    for key, increments in pieces.items():
        listed = sorted(dict(item for each in increments for item in each.listed).items())
        groups.append(
            AuditGroup(
                site=key.site,
                op=key.op,
                value=key.value,
                count=sum(each.count for each in increments),
                samples=tuple(index for index, _ in listed),
                paths=tuple(path for _, path in listed if path),
                dataset=key.dataset,
            )
        )
    return tuple(sorted(groups, key=lambda group: -group.count))


def worst_histogram(
    parts: Iterable[dict[str, list[tuple[int, int, bool, int]]]],
) -> tuple[Bin, ...]:
    """Of the indices given to the op that met the most bad ones, or else to the first op."""
    by_op: dict[str, collections.Counter[tuple[int, int, bool]]] = {}
    for part in parts:
        for op, bins in part.items():
            for low, high, bad, count in bins:
                by_op.setdefault(op, collections.Counter())[low, high, bad] += count
    worst = max(
        by_op.values(),
        key=lambda bins: sum(count for (_, _, bad), count in bins.items() if bad),
        default=collections.Counter(),
    )
    return tuple(Bin(low, high, count, bad) for (low, high, bad), count in sorted(worst.items()))


def _clauses(audit: Audit, samples: dict[str, set[int]], stopped: str | None) -> list[str]:
    clauses = []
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
