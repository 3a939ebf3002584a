"""Brings what an earlier release stored up to today's form, as it is read.

Everything else in the package reads only today's formats.
"""

import itertools
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cudatriage.probe.files.journal import Journal

# Facts that a team's rule may still name. They count as not measured, so such a rule is undecided.
RETIRED_FACTS = frozenset("batch_serial seen seen_zero subtraction_at vocabulary_setting".split())
# Terms that were once built in, each before any that it uses. A file that names one is given it.
_RETIRED_TERMS = {
    "named_like_a_detector": "is_detector or mentions('roi', 'rcnn', 'fastrcnn', 'anchor', "
    "'proposal', 'ssd', 'detector')",
    "is_outlier": "surveyed == dataset_size and bad_samples <= 3 and bad_samples * "
    "100 <= surveyed and value > limit and all_valid_max == limit - 1",
    "more_classes": "('Raise ' ~ class_setting ~ ' from ' ~ limit ~ ' to at least ' ~"
    " needed if class_setting else 'Load the model with a num_labels "
    "of at least ' ~ needed if library == 'transformers' else 'Give "
    "the model and the loss at least ' ~ needed ~ ' classes') if "
    "needed is defined and limit is defined",
    "resize": "'Call ' ~ (resize_on or 'model') ~ '.resize_token_embeddings(' ~"
    " (tokenizer_size or 'len(tokenizer)') ~ ') after adding tokens' "
    "~ (', and before the adapter is added. Pass modules_to_save=' ~ "
    "frozen_tables | list ~ ' in its config, or the new rows stay "
    "frozen.' if frozen_tables else ', so that there are at least ' ~"
    " ([needed, tokenizer_size or 0] | max) ~ ' rows.') if needed is "
    "defined",
    "match_vocabulary": '("Encode the data with the model\'s own tokenizer, or " ~ '
    "larger_vocabulary ~ '.' if resizable or tokenizer_size else \"If "
    "the data's vocabulary has such ids, \" ~ larger_vocabulary ~ '. "
    "If not, encode the data again with the vocabulary that the model"
    " was sized for.') if needed is defined",
    "larger_vocabulary": "'set ' ~ 'vocab_size' ~ ' to at least ' ~ needed if needed is defined",
}
# Clues that were once built in. A team's file that names one is given its definition.
_RETIRED_CLUES: dict[str, dict[str, Any]] = {
    "other-device": {
        "says": "A GPU other than the first is in use, which some extensions ignore",
        "weight": 1,
        "words": ["cuda:"],
        "pattern": "cuda:[1-9]",
    },
    "randperm-bug": {
        "says": "This line number is that of PyTorch 1.8, whose CUDA randperm could return garbage",
        "where": "error",
        "pattern": r"^IndexKernel\.cu:142:",
    },
    "torch-1-8": {
        "says": "The assertion stands on the line that it has in PyTorch 1.8",
        "where": "error",
        "pattern": r"^IndexKernel\.cu:142: .*index >= -sizes",
    },
    "sentinel-frames": {
        "says": "The traceback is in a neighbour search, which marks an empty slot with an index "
        "past the end",
        "weight": 4,
        "where": "frames",
        "pattern": "query_ball_point|index_points|ball_query",
    },
    "animatediff-frames": {
        "says": "The traceback is where the AnimateDiff extension picks frames from the batch",
        "weight": 3,
        "where": "calls",
        "pattern": r"animatediff_infv2v\.py",
    },
}


def upgraded_report(report: dict[str, Any]) -> dict[str, Any]:
    """The earliest audits list only sample numbers. Today each has a loader and a row."""
    audit = report.get("audit")
    if not isinstance(audit, dict) or not isinstance(audit.get("samples"), list):
        return report
    loaders = audit.get("loaders") or []
    if not loaders and audit["samples"]:
        loaders = [{"name": "", "samples": audit["samples"]}]
    if isinstance(loaders, list):
        loaders = [_with_rows(each) if isinstance(each, dict) else each for each in loaders]
    return report | {"audit": audit | {"loaders": loaders}}


def _with_rows(loader: dict[str, Any]) -> dict[str, Any]:
    if loader.get("bad") or not isinstance(loader.get("samples"), list):
        return loader
    return loader | {"bad": [{"sample": index} for index in loader["samples"]]}


def upgrade_signature_files(files: list[dict[str, Any]]) -> None:
    """Brings a team's parsed files, given in the order in which they are read, up to format 2.

    In format 1, rules were tried in the order written, a fact that was not measured counted as
    absent, and a clue could name a `fact`. What is malformed is left for the loader to refuse.
    """
    old = [file for file in files if file["format"] == 1]
    rules = [rule for file in old for rule in _tables(file, "cause")]
    for rule, following in itertools.pairwise(rules):
        if isinstance(following.get("name"), str):
            rule.setdefault("overrides", [following["name"]])
    for file in old:
        for table in (*_tables(file, "cause"), *_tables(file, "clue")):
            table["unmeasured_is_absent"] = True
        for clue in _tables(file, "clue"):
            if isinstance(clue.get("fact"), str) and "when" not in clue:
                clue.update(when=clue.pop("fact").replace("-", "_"), quotes=True)
    for file, (name, term) in itertools.product(old, _RETIRED_TERMS.items()):
        if name in repr(file) and isinstance(file.get("terms", {}), dict):
            file["terms"] = {name: term, **file.get("terms", {})}
    defined = [clue.get("id") for file in files for clue in _tables(file, "clue")]
    for file, (name, clue) in itertools.product(old, _RETIRED_CLUES.items()):
        if name not in defined and name in repr(file) and isinstance(file.get("clue", []), list):
            file["clue"] = [*file.get("clue", []), {"id": name, **clue}]


def _tables(file: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tables = file.get(key)
    return [each for each in tables if isinstance(each, dict)] if isinstance(tables, list) else []


def upgrade_journal(journal: "Journal") -> None:
    """Writes entries for the earliest run folders, which kept only originals and new names."""
    # Imported late, since every report comes through this module, and few have a journal.
    from cudatriage.probe.files.areas import files_under
    from cudatriage.probe.files.journal import PathState, state_of

    areas = journal.areas
    if any(files_under(os.path.join(areas.root, "journal"))):
        return
    found = {path: state_of(areas.place("before", path)) for path in areas.originals()}
    for top in areas.paths_named_in("new") if found else ():
        for path in (top, *files_under(top, True)):
            found.setdefault(path, PathState())
    journal.adopt(found)


def upgraded_audit(old: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn an earlier `--keep-going` record of groups into a record of rows for each dataset."""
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
