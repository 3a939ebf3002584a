"""What a scan covered, in words."""

from pathlib import PureWindowsPath

from cudatriage.probe.protocol.pinpoint import format_number
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, AuditLoader
from cudatriage.views import phrases, source_facts
from cudatriage.views.phrases import Aside, Code, Phrase, phrase

MOST_CHECKS = 4


def of_loader(loader: AuditLoader) -> list[Phrase]:
    """Empty for a `--keep-going` run, which does not count the samples that it meets."""
    if loader.checked is None:
        return []
    total = "" if loader.size is None else f" of {loader.size:,}"
    counts = f"{loader.checked:,}{total} read, {len(loader.samples):,} bad"
    counts += (
        ", besides those with no number" if any(row.sample is None for row in loader.bad) else ""
    )
    values_first = sorted(loader.checks, key=lambda check: check.sizes_only)
    checks = list(dict.fromkeys(map(_check, values_first)))
    more = len(checks) - MOST_CHECKS
    unchecked = phrases.listed(loader.unchecked_fields, 8)
    return [
        phrase(Code(loader.name), counts),
        *checks[:MOST_CHECKS],
        *([(Aside(f"and {more:,} more checks in the JSON report"),)] if more > 0 else []),
        *(
            [(Aside("reached no check that could be replayed:"), Code(unchecked))]
            if unchecked
            else []
        ),
        *((Aside(text),) for text in loader.limits),
    ]


def _check(check: FieldCheck) -> Phrase:
    site = check.site
    how = "" if check.exact else "; only its unusual values were tried"
    return phrase(
        "the batch's size" if check.sizes_only else Code(", ".join(check.fields)),
        Aside(f"{check.op} needs {check.requirement}{how}"),
        Aside(f"at {PureWindowsPath(site.file).name}:{site.line}") if site else None,
    )


def bad_samples(audit: Audit) -> list[tuple[AuditLoader, BadSample]]:
    return [(loader, row) for loader in audit.loaders for row in loader.bad]


def what_is_wrong(row: BadSample) -> Phrase:
    value = None if row.value is None else Code(format_number(row.value))
    doubt = Aside("(inferred: not tried itself)") if row.inferred else None
    return phrase(value, row.error, doubt)


def where_it_is(row: BadSample) -> Phrase:
    if row.source is None:
        return ()
    place = source_facts.files(row.source) or source_facts.row(row.source)
    return (*place, *source_facts.cell(row.source))
