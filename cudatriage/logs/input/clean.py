"""Undoes what terminals, log shippers, web pages and e-mail do to text."""

import functools
import html
import json
import re
import unicodedata

from chardetng_py import detect

from cudatriage.logs.input.line_repair import restore_lines

_TEXT_FIELDS = (
    *("log", "message", "msg", "MESSAGE", "textPayload", "text", "data", "line"),
    *("error", "exc_info", "exception", "traceback", "stack_trace"),
)
_JSON_LINE = re.compile(r'^\{ ?".*\}[ ,\r]*$\n?', re.MULTILINE)
# The escape character is often spelt out, replaced or lost on the way.
_TERMINAL_CODE = re.compile(
    r"(?:\x1b|\\x1b|\\u001[bB]|[\\#]033|\^\[|[\ufffd\u241b\u2190])\[[0-9;?]{0,40}[A-Za-z]"
    r"|\x1b\][^\a\x1b\n]{0,400}(?:\a|\x1b\\)|\x1b\(B|\[\d{1,2}(?:;\d{1,3}){0,8}m(?!\])"
)
_MAYBE_TERMINAL_CODE = re.compile(r"\[[0-9;?]{0,40}+[A-HJKhlm](?!\w*\])|\[\d++m")
# Windows paths (torch\nn) and some conditions ("...\n") hold the same two characters.
_ESCAPED_NEWLINE = re.compile(
    r'(?:\\r)?\\n(?:(?![a-z0-9_"]|\\[^nt]|\.\w)|(?=torch\.|unknown:))|(?<=failed\.)\\n'
)
_ENTITY = re.compile(r"&(?:amp;)*(?:[lg]t|amp|quot|apos|nbsp|#\d{2,5}|#x[0-9a-fA-F]{2,4});")
_HTML_BREAK = re.compile(r"<br ?/?>|</(?:p|div|pre)>")
_HTML_TAG = re.compile(r"</?(?:span|code|pre|div|font|strong|em|[abp])(?: [^<>\n]{0,600})?>")
_LINK = re.compile(r"\[([^\[\]\n]{1,400})\]\((?:https?|file|vscode[\w-]*):[^\s()]{0,900}\)")
_PLAIN = {
    **dict.fromkeys(map(chr, [*range(1, 9), *range(14, 32), 0x7F, 0x200B, 0xFEFF]), ""),
    **dict.fromkeys("\r\x0b\x0c\u2028", "\n"),
    **dict.fromkeys("\xa0\u202f" + "".join(map(chr, range(0x2002, 0x200B))), " "),
    **dict(zip("\u2018\u2019\u201c\u201d：，（）", "''\"\":,()", strict=True)),
}
TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# With zeros for digits most lines of a log are alike, so few are ever examined.
_guess = functools.lru_cache(maxsize=256)(functools.partial(detect, allow_utf8=True))


def decode(data: bytes) -> str:
    """Decodes each line by itself, since programs with different encodings share one log."""
    lines = data.splitlines(keepends=True)
    return "".join(line.decode(_guess(line.translate(TO_ZERO)), "replace") for line in lines)


def clean(text: str) -> str:
    """The text as the job printed it, as far as that can be told."""
    if "{" in text and ('{"' in text or '{ "' in text):
        text = _JSON_LINE.sub(_json_text, text)
    if "\x1b" in text or _MAYBE_TERMINAL_CODE.search(text):
        text = _TERMINAL_CODE.sub("", text)
    if "\\" in text:
        text = _ESCAPED_NEWLINE.sub("\n", text).replace('\\"', '"').replace("\\'", "'")
    if ">" in text and ("</" in text or "<br" in text):
        text = _HTML_TAG.sub("", _HTML_BREAK.sub("\n", text))
    text = _ENTITY.sub(lambda found: html.unescape(re.sub("(amp;)+(?=.)", "", found[0])), text)
    if "(" in text and "](" in text:
        text = _LINK.sub(r"\1", text)
    text = text.replace("\0", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    # Sixty searches for one character take less time than one search for any of them.
    for odd in filter(text.__contains__, _PLAIN):
        text = text.replace(odd, _PLAIN[odd])
    return restore_lines(unicodedata.normalize("NFC", text))


def _json_text(line: re.Match[str]) -> str:
    try:
        record = json.loads(line[0].rstrip(" ,\r\n"))
    except (ValueError, RecursionError):
        return line[0]
    texts = [record[key] for key in _TEXT_FIELDS if isinstance(record.get(key), str)]
    if not texts:
        return line[0]
    text = "\n".join(texts).encode("utf-8", "replace").decode()
    if "log" in record and "stream" in record and len(text) >= 16000:
        return text  # Docker splits a long line over several records
    rank = record.get("rank")
    label = f"[rank{rank}]: " if type(rank) is int else ""
    return "".join(f"{label}{part}\n" for part in text.splitlines())
