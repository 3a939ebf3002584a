"""Undoes what terminals, log shippers, web pages and e-mail do to text.

First come the changes to characters, such as colour codes and entities. Then come those to whole
lines: quoting, numbering, emphasis and wrapping.
"""

import collections
import functools
import html
import itertools
import json
import re
import unicodedata

from chardetng_py import detect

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

_QUOTE_MARKS = re.compile(r"^ {0,3}(?:>(?: |$|(?=>)))+", re.MULTILINE)
_LINE_NUMBER = re.compile(r" {0,6}(\d{1,9})(?:[\t ]|[:-](?!\d\d[:-])|$)")
_TASK_LABEL = re.compile(r" *\d+:(?: |$)")
_FEWEST_NUMBERED = 3
_EMPHASISED = re.compile(r"^([ \t]*+)(\*\*|[_`])(.{1,4000})\2[ \t]*$", re.MULTILINE)
_MAYBE_EMPHASISED = re.compile(r"\n[ \t]*+[*_`]")
# A line that stops in the middle of an assertion, a frame or a CUDA message. These are searched
# for one by one, since a pattern that opens with a literal is many times faster.
_UNFINISHED = (
    re.compile(r'File "(?!.*", line \d+,? in [\w<>]+\s*$)', re.MULTILINE),
    re.compile(r"aten[/\\]src(?!.*failed)"),
    re.compile(r"block: \[(?!.*failed)"),
    re.compile(r"Assertion `(?!.*failed)"),
    re.compile(r"CUDA kernel errors(?!.*incorrect)"),
)
# No program breaks a line inside one of these words.
_ERROR_WORD = re.compile(
    r"[Aa]ssert(?:ion)?|failed|block|thread|device-side|triggered|[Ee]rror|illegal|memory|access"
    r"|encountered|Segmentation|collective|operation|timeout|index|bounds|dimension|range"
)
_LONGEST_WORD = 12
_NEW_RECORD = r'[^\S\n]*+(?:File "|Traceback \(|[\w.]++(?<=[\w.]Error): )| {4}\S'
# Mail and PowerShell wrap between words, which can part a frame's file from its line.
_BROKEN_FRAME = re.compile(r'(File(?= ?\n *")|",(?= ?\n *line\b)|", line(?= ?\n *\d))\s+')
_MAYBE_BROKEN_FRAME = re.compile(r"\n(?:(?<=[e,]\n)|(?<=[e,] \n))")
_WIDTHS = range(40, 400)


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


def restore_lines(text: str) -> str:
    if ">" in text and (text.startswith(">") or "\n>" in text):
        text = _QUOTE_MARKS.sub("", text)
    text = _unwrap(_unnumber(text.split("\n")))
    if _MAYBE_EMPHASISED.search(f"\n{text}"):
        text = _EMPHASISED.sub(r"\1\3", text)
    if "F" in text and "File" in text and _MAYBE_BROKEN_FRAME.search(text):
        text = _BROKEN_FRAME.sub(r"\1 ", text)
    return text


def _unnumber(lines: list[str]) -> list[str]:
    """Takes off the rising numbers of `grep -n`, `cat -n` or a log viewer."""
    if len(lines) > 1 and lines[1] != "--" and not _LINE_NUMBER.match(lines[1]):
        return lines
    inner = [line for line in lines[1:-1] if line != "--"]  # the ends may be cut
    if len(inner) < _FEWEST_NUMBERED or not all(map(_LINE_NUMBER.match, inner)):
        return lines
    numbers = [int(found[1]) for line in inner if (found := _LINE_NUMBER.match(line))]
    rising = all(earlier < later for earlier, later in itertools.pairwise(numbers))
    # srun's task labels can rise too, but it puts a space after every colon.
    if not rising or all(map(_TASK_LABEL.match, filter(None, lines))):
        return lines
    return [line[found.end() :] if (found := _LINE_NUMBER.match(line)) else line for line in lines]


def _unwrap(lines: list[str]) -> str:
    """The text, with the lines rejoined that a terminal broke at a fixed column."""
    lengths = collections.Counter(map(len, lines))
    width, text = _wrap_width(lines, lengths), "\n".join(lines)
    if width is None:
        return text
    text = f"\n{text}"
    if width - 1 in lengths:
        # Pasting drops a space in the last column. NUL, which clean text lacks, stands in for it.
        text = _break_after(width - 1).sub("\0\n", text)
    return _break_after(width).sub("", text).replace("\0", " ")[1:]


def _break_after(width: int) -> re.Pattern[str]:
    """The end of a line of this width, unless the line looks complete or the next looks new."""
    return re.compile(
        rf"\n(?<=\n(.{{12}}).{{{width - 12}}}\n)(?<!  \n)(?<![$│]\n)(?<!failed\.\n)"
        rf"(?=.)(?!\1|{_NEW_RECORD})"
    )


def _wrap_width(lines: list[str], lengths: collections.Counter[int]) -> int | None:
    longest = max(lengths)
    seams = (
        line[-_LONGEST_WORD:] + following[:_LONGEST_WORD]
        for line, following in itertools.pairwise(lines)
        if len(line) == longest and (line[-1].isalpha() or line[-1] == "-")
    )
    if longest in _WIDTHS and any(map(_splits_a_word, seams)):
        return longest
    common = [length for length, count in lengths.items() if count > 1 and length in _WIDTHS]
    if not common:
        return None
    width = max(common)
    if sum(count for length, count in lengths.items() if length > width) > lengths[width] / 2:
        return None
    full = "\n".join([line for line in lines if len(line) == width and not line.endswith("  ")])
    return width if any(pattern.search(full) for pattern in _UNFINISHED) else None


@functools.lru_cache(maxsize=1024)
def _splits_a_word(seam: str) -> bool:
    return any(word.start() < _LONGEST_WORD < word.end() for word in _ERROR_WORD.finditer(seam))
