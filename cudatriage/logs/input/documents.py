"""Inputs that are one JSON document: a notebook, or a report saved earlier."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from cudatriage.facts.log_facts import SavedReport
from cudatriage.logs.input.unpack import peek

MAX_DOCUMENT = 16 << 20
_OPENING = re.compile(rb'\s*\{\s*"(\w+)"\s*:')
_SORTED_REPORT = re.compile(rb'\s*\{\s*"attempts"\s*:\s*\[\s*\{\s*"changes"')  # as by `jq -S`
# A file of JSON lines goes on with another object; a document does not.
_SECOND_RECORD = re.compile(rb"\}\s*\n\{")


def open_document(
    name: str, chunks: Iterator[bytes], warnings: list[str]
) -> SavedReport | Iterator[bytes]:
    """A saved report, a notebook's outputs, or else the stream as it was."""
    head, chunks = peek(chunks, 1 << 16)
    opening = _OPENING.match(head.removeprefix(codecs.BOM_UTF8))
    if not opening or _SECOND_RECORD.search(head):
        return chunks
    if opening[1] == b"schema_version" or _SORTED_REPORT.match(head):
        return SavedReport(name, b"".join(chunks))
    data, chunks = peek(chunks, MAX_DOCUMENT)
    document = _parse(data) if len(data) < MAX_DOCUMENT else {}
    if {"schema_version", "events"} <= document.keys():
        return SavedReport(name, data)
    if isinstance(document.get("cells"), list):
        return (text.encode("utf-8", "replace") for text in _outputs(document["cells"]))
    if opening[1] == b"cells":
        warnings.append(
            f"The notebook {name} is damaged or larger than {MAX_DOCUMENT >> 20} MB, "
            "so it was read as plain text, source cells included."
        )
    return chunks


def _parse(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, RecursionError):
        return {}


def _outputs(cells: list[Any]) -> Iterator[str]:
    for cell in cells:
        for output in _items(_field(cell, "outputs")):
            text = _field(output, "text") or _field(_field(output, "data"), "text/plain")
            yield "".join(map(str, _items(text))) + "\n"
            if traceback := _items(_field(output, "traceback")):
                yield "\n".join(map(str, traceback)) + "\n"
            elif error := _field(output, "ename"):
                yield f"{error}: {_field(output, 'evalue')}\n"


def _field(holder: object, key: str) -> object:
    return holder.get(key) if isinstance(holder, dict) else None


def _items(value: object) -> list[Any]:
    """Notebooks store text as one string or as a list of lines."""
    return value if isinstance(value, list) else [value] if value else []
