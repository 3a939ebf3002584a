"""Brings the records of an earlier release's `--keep-going` up to today's form."""

from typing import Any


def upgraded_audit(old: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn one record with groups for all datasets into a record of rows for each dataset."""
    samples, sizes = dict(old.get("samples", {})), dict(old.get("sizes", {}))
    groups = [dict(group) for group in old["groups"]]
    records = []
    for name in dict.fromkeys([*samples, *(group.get("dataset") for group in groups), None]):
        checks, bad, repeats = [], list[dict[str, Any]](), list[dict[str, Any]]()
        for check, group in enumerate(each for each in groups if each.get("dataset") == name):
            checks.append({"fields": [], "op": group["op"], "site": group["site"]})
            row, files = {"check": check, "value": group["value"]}, dict(group.get("listed", ()))
            for index in dict.fromkeys([*files, *group.get("first_seen", ())]):
                source = {"files": [files[index]]} if files.get(index) else None
                bad.append(row | {"sample": index, "source": source})
            (repeats if name else bad).append(row | {"sample": None, "count": group["count"]})
        with_rows = {row["sample"] for row in bad}
        bad += ({"sample": index} for index in samples.get(name, ()) if index not in with_rows)
        about = {"loader": 0, "dataset": name or "", "name": name, "size": sizes.get(name)}
        records.append(about | {"checks": checks, "bad": bad, "repeats": repeats})
    stopped = [old["stopped"]] if old.get("stopped") else []
    records[-1] |= {"histograms": old.get("histograms", {}), "left_out": stopped}
    return records
