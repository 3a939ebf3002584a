"""Undoes compression, wide encodings and JSON documents, and cuts the result into blocks.

Each step takes and gives an iterator of byte chunks, so memory stays flat.
"""

from __future__ import annotations

import codecs
import functools
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cudatriage.errors import TriageError
from cudatriage.facts.log_facts import SavedReport

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK = 1 << 18  # small enough to stay in the processor's cache over several passes
_SNIFF = 1024
_MAX_LAYERS = 3
_ARCHIVE = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<bz2>BZh[1-9](?:1AY|\x17rE))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zip>PK\x03\x04)"
)
_LINE_ENDS = (b"\n", b"\r\n")
# Best first: a cut after a whole assertion keeps wrapped and one-line floods countable.
_ASSERTION_CUTS = (
    *(b"failed.\n", b"failed.\r\n"),
    *(b"failed."[:at] + end + b"failed."[at:] + end for at in range(1, 7) for end in _LINE_ENDS),
)
_OTHER_CUTS = (b"\n", b"\r", b"failed.", b" ")
_CUT_WINDOW = 4096

MAX_DOCUMENT = 16 << 20
_OPENING = re.compile(rb'\s*\{\s*"(\w+)"\s*:')
_SORTED_REPORT = re.compile(rb'\s*\{\s*"attempts"\s*:\s*\[\s*\{\s*"changes"')  # as by `jq -S`
# A file of JSON lines goes on with another object; a document does not.
_SECOND_RECORD = re.compile(rb"\}\s*\n\{")


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the stream with nothing taken from it."""
    taken, total = [], 0
    while total < size and (chunk := next(chunks, None)) is not None:
        taken.append(chunk)
        total += len(chunk)
    head = b"".join(taken)
    return head[:size], itertools.chain([head], chunks)


def unpack(name: str, chunks: Iterator[bytes], warnings: list[str]) -> Iterator[bytes]:
    """The text inside, in an encoding that ASCII is part of. Formats are told by content."""
    head, chunks = peek(chunks, _SNIFF)
    for _ in range(_MAX_LAYERS):
        if not (archive := _ARCHIVE.match(head)):
            break
        if archive.lastgroup == "zip":
            raise TriageError(f"{name} is a zip archive: unzip it and name the folder")
        inflated = _decompress(name, archive.lastgroup, _ChunkFile(chunks), warnings)
        head, chunks = peek(inflated, _SNIFF)
    # A log that was emptied while the job wrote to it starts with a hole of NULs.
    encoding = json.detect_encoding(re.sub(rb"^\0{4,}", b"", head))
    if encoding.startswith("utf-8"):
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def blocks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that end between records, the same however the bytes happened to arrive."""
    carry = b""
    for chunk in _even_chunks(chunks):
        if len(chunk) < BLOCK:
            carry += chunk
            continue
        cut = _cut(chunk)
        yield b"".join((carry, memoryview(chunk)[:cut]))
        carry = chunk[cut:]
    if carry:
        yield carry


def _even_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    waiting, size = [], 0
    for chunk in chunks:
        waiting.append(chunk)
        size += len(chunk)
        if size >= BLOCK:
            data, whole = b"".join(waiting), size - size % BLOCK
            yield from (data[start : start + BLOCK] for start in range(0, whole, BLOCK))
            waiting, size = [data[whole:]] if size > whole else [], size - whole
    yield b"".join(waiting)


def _cut(chunk: bytes) -> int:
    near_a_failure = chunk.rfind(b"failed.", -_CUT_WINDOW) >= 0 or b"`" in chunk[-_CUT_WINDOW:]
    for ending in _ASSERTION_CUTS + _OTHER_CUTS if near_a_failure else _OTHER_CUTS:
        if (found := chunk.rfind(ending, -_CUT_WINDOW)) >= 0:
            return found + len(ending)
    return len(chunk)


class _ChunkFile(io.RawIOBase):
    """Chunks as a file, which is what the decompressors take."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(target), len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _decompress(name: str, kind: Any, packed: _ChunkFile, warnings: list[str]) -> Iterator[bytes]:
    from xopen import xopen  # late, as it would add a tenth to the start-up time of a plain log

    size = 0
    try:
        # xopen's quicker gzip reader drops its last block at a cut, and the crash is at the end.
        opened: Any = (
            gzip.open if kind == "gz" else functools.partial(xopen, threads=0, format=kind)
        )
        file = opened(io.BufferedReader(packed), "rb")
        for chunk in iter(lambda: file.read1(BLOCK), b""):
            size += len(chunk)
            yield chunk
    except TriageError:
        raise
    except Exception:  # each decompressor has errors of its own
        if not size:
            raise TriageError(
                f"cannot read {name}: its compressed data is cut off or damaged"
            ) from None
        warnings.append(
            f"The compressed data in {name} is cut off or damaged. "
            "Only the part before that was read, so the crash may be missing."
        )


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
