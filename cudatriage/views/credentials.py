"""Finding credentials in text, by their own shape or by the name that they are given.

Logs are untrusted, so the time is linear: each pattern either starts only where a word starts
and never gives back what it took, or looks a bounded way ahead.
"""

import re
from collections.abc import Callable, Iterator

REDACTED = "[redacted]"
# Is told the kind and the text of each secret that is removed.
OnRemoved = Callable[[str, str], None]

# A word also starts after the "%3D" of a URL and after the "\n" of a repr.
_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2})|(?<=\\[nrt]))"
_PEM = r"-----{} [A-Z ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----"
# The first group is the secret.
_SHAPES = [
    (kind, re.compile(pattern))
    for kind, pattern in [
        ("private key", rf"(?s)({_PEM.format('BEGIN')}.*?(?:{_PEM.format('END')}|\Z))"),
        ("Hugging Face token", _START + r"((?:hf|api_org)_[A-Za-z0-9]{16,}+)"),
        ("GitHub token", _START + r"(gh[pousr]_[A-Za-z0-9]{16,}+|github_pat_\w{16,}+)"),
        ("AWS key", _START + r"((?:AKIA|ASIA)[A-Z0-9]{16,}+)"),
        ("W&B key", _START + r"(wandb_v1_[\w-]{16,}+|local-[0-9a-f]{40})"),
        ("W&B key", r"(?i)(?:wandb|w&b)[^\n]{0,24}?(?:login|key)[^\n]{0,40}?\b([0-9a-f]{40})\b"),
        ("API key", _START + r"((?:sk|glpat|xox[abprs]|pypi|nvapi)-[\w-]{20,}+|AIza[\w-]{30,}+)"),
        ("API key", _START + r"(dapi[0-9a-f]{32}(?:-\d)?)"),  # Databricks
        ("bot token", r"(?<!\d)\d{8,12}:(AA[\w-]{30,}+)"),  # Telegram
        (
            "e-mail address",
            r"(?<![\w.+/:-])(?!git@)([\w.+-]{1,64}+@(?:[A-Za-z0-9-]{1,63}+\.){1,4}[A-Za-z]{2,12}+)(?![\w:-])",
        ),
        ("account name", r"(?i)(?:logged in as:? |wandb\.ai/(?!authorize|site))([\w-]{2,64}+)"),
        ("bearer token", r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+)"),
        ("bearer token", r"(?i)\bbearer[ \t]++([\w.~+/=-]{8,}+)"),
        ("webhook", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]++)"),
        ("password", r"://[^\s/:]*+:(?!\d++/)([^\s/]+(?=@)|[^\s@]{1,128}+(?=@))"),
        ("password", r"://([\w-]{20,}+)@"),
        ("password", r"(?<!\S)(?:-u|--user)[ =][\"']?[\w.@-]++:(?!\d++(?!\S))([^\s\"']++)"),
    ]
]

_QUOTE = r"""(?:\\?["'])"""
_NAME_THEN_VALUE = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]++)
    (?: {_QUOTE}?\]?[ \t]*+(?:=>|=(?!=)|:(?!:))[ \t]*+
      | [ \t]++\.{{3,}}+[ \t]*+  # a table of arguments, as Megatron prints
      | (?P<gap>[ \t]++|["'],[ \t]*+)(?!{_QUOTE}?--) )  # only a flag takes its value like this
    """,
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?i:(?:bearer|basic|token)[ ])?
    (?: \\["']([^\\\n]*+) | b?"((?:\\.|[^"\\\n])*+) | b?'((?:\\.|[^'\\\n])*+) | (\S++) )""",
    re.VERBOSE,
)
_VALUE_IN_URL = re.compile(r"""([^\s&#"']++)""")
# What stands for a secret without being one: a constant, a variable, or our own mark.
_NO_SECRET = re.compile(
    rf"""{_QUOTE}?(?i:bearer[ ]|token[ ])?(?:
        (?i:none|null|true|false)(?![^\s,;)}}"']) | \$\{{?[A-Z_]++\b | {re.escape(REDACTED)}
    ) | (?:self|args|opts?|cfg|config|settings|kwargs|os|getpass)[.\[]""",
    re.VERBOSE,
)
_SERVICES = "api|auth|access|secret|private|wandb|hf|hub|huggingface|github|gitlab|openai|aws"
# Matched against the end of a name, in lower case and without its separators.
_PASSWORD_NAME = re.compile(
    r"(?:passw(?:or)?d|passphrase|^pw|(?:db|mysql|redis|smtp)(?:pass|pwd))$"
)
_KEY_NAME = re.compile(
    rf"""(?: secret | secretkeybase | credential | authorization | cookie | connectionstring
    | (?:{_SERVICES}|account|license|subscription|encryption|signing|master)key
    | (?:{_SERVICES}|gh|session|security|refresh|bearer|oauth|bot|slack|sas|vault)token
    | amzsignature | googsignature )$""",
    re.VERBOSE,
)
# In machine learning "token" and "key" mostly mean something else, so the value has to decide.
_VAGUE_NAME = re.compile(r"(?:token|key|auth|sig|signature|pass|pwd|credentials)$")
_WORD = re.compile(rf"{_QUOTE}?([\w+/%-]{{8,}}+)(?![.(\[])")


def remove_secrets(text: str, removed: OnRemoved) -> str:
    for kind, pattern in _SHAPES:
        text = _blank(text, ((kind, *hit.span(1)) for hit in pattern.finditer(text)), removed)
    return _blank(text, _named_values(text), removed)


def kind_of_named(name: str) -> str | None:
    """The kind of secret that any value of this option or variable is, if it is one."""
    ending = _ending(name)
    if _PASSWORD_NAME.search(ending):
        return "password"
    return "named secret" if _KEY_NAME.search(ending) else None


def _ending(name: str) -> str:
    return re.sub(r"[_.-]", "", name[-40:].lower()).rstrip("0123456789")


def _named_values(text: str) -> Iterator[tuple[str, int, int]]:
    position = 0
    while named := _NAME_THEN_VALUE.search(text, position):
        name, position = named["name"], named.end()
        if (named["gap"] and not name.startswith("--")) or _NO_SECRET.match(text, position):
            continue
        in_url = text[max(named.start() - 1, 0)] in "?&"
        kind = kind_of_named(name)
        if kind is None and not _is_random(name, text, position, in_url):
            continue
        if value := (_VALUE_IN_URL if in_url else _VALUE).match(text, position):
            start, position = value.span(value.lastindex or 0)
            secret = text[start:position]
            if value.lastindex == 4:  # unquoted, so punctuation at its end is the sentence's
                secret = secret.rstrip("\"',;)]}")
            if secret and secret != name:
                yield kind or "named secret", start, start + len(secret)


def _is_random(name: str, text: str, position: int, in_url: bool) -> bool:
    """Whether a value with a vague name is more like a credential than a word or a number."""
    if not _VAGUE_NAME.search(_ending(name)) or not (match := _WORD.match(text, position)):
        return False
    word = match[1]
    if word.startswith("/") or word.isdigit():
        return False
    if in_url or name == "--token" or (name.isupper() and name.endswith(("TOKEN", "_PASS"))):
        return True
    shortest = 8 if name.lower().endswith("token") else 16
    return len(word) >= shortest and bool(re.search(r"\d[A-Za-z]|\d{3}", word))


def _blank(text: str, spans: Iterator[tuple[str, int, int]], removed: OnRemoved) -> str:
    pieces, position = [], 0
    for kind, start, end in spans:
        if text[start:end] != REDACTED:
            removed(kind, text[start:end])
            pieces += [text[position:start], REDACTED]
            position = end
    return "".join([*pieces, text[position:]])
