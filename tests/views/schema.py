"""The JSON Schema that the report's types imply. `python -m tests.views.schema` saves it."""

import json

import msgspec

from cudatriage.report import SCHEMA_VERSION, Report
from tests.support import ROOT

SAVED = ROOT / "docs" / "report.schema.json"
# Every field is always written, but a report of an earlier release lacks these.
ADDED_LATER = {
    "Report": {"files", "fix"},
    "FieldCheck": {"limit", "census"},
    "Pinpoint": {
        "census",
        "source",
        "library_site",
        "limit_origin",
        "limit_setting",
        "kernel",
        "bad_step",
        "replay",
    },
    "Picture": {"stride"},
    "Link": {"library_site", "module"},
    "Audit": {"loaders", "left_out", "real_weights"},
    "AuditGroup": {"dataset", "cause"},
    "Cause": {"in_verdict", "restating", "quoted_data", "changes", "open_question"},
    "NextStep": {"gives_fix"},
}


def derive():
    types = json.loads(msgspec.json.encode(msgspec.json.schema(Report)["$defs"]))
    for name, record in types.items():
        record["required"] = [f for f in record["properties"] if f not in ADDED_LATER.get(name, ())]
        for field in record["properties"].values():
            field.pop("default", None)
    report = types.pop("Report")
    report["properties"]["schema_version"] = {"const": SCHEMA_VERSION}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **report,
        "title": "cudatriage report",
        "description": "reference/json.md says what the fields mean.",
        "$defs": dict(sorted(types.items())),
    }


def _laid_out(value, depth=0):
    """One line a field."""
    if not isinstance(value, dict) or not (depth in (0, 1) or _is_record_level(value)):
        return json.dumps(value)
    indent = "  " * depth
    lines = [f'{indent}  "{key}": {_laid_out(item, depth + 1)}' for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _is_record_level(value):
    return "properties" in value or all(isinstance(item, dict) for item in value.values())


if __name__ == "__main__":
    SAVED.write_text(_laid_out(derive()) + "\n", encoding="utf-8")
