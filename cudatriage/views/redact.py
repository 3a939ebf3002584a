"""Taking the user's data, secrets and user names out of a report that will be shared."""

import dataclasses
import functools
import re
from collections.abc import Iterator

from cudatriage import shell
from cudatriage.report import Report
from cudatriage.views.credentials import REDACTED, kind_of_named, remove_secrets
from cudatriage.views.private_data import without_data
from cudatriage.views.strings import map_text
from cudatriage.wording import counted

USER = "USER"
USER_NAME = "user name"
STAYS = "Host and project names, lines of code and whatever else the job printed stay in."
# What was found in one place is looked for in all others, within these bounds.
MOST_REPEATED = 50
REPEATED_LENGTHS = range(6, 200)

_HOME = re.compile(
    r"""(?P<windows>(?:\\|:/|/[a-z]/)Users[/\\]++)
      (?P<spaced>[^/\\\n:"<>|,;]{1,64}+(?=[/\\]) | [\w.@$-]++(?:[ ][A-Z][\w.-]*+){0,3})
    | (?P<home>[/\\](?:homes?\d*+|[Uu]sers|scratch\d*+)[/\\]++(?:(?:[a-z]|users)/)?+)
      (?P<name>[\w.@$-]++)""",
    re.VERBOSE,
)
# Accounts that name nobody, and are also ordinary folder names.
_COMMON_ACCOUNTS = frozenset(
    {"admin", "app", "data", "dev", "model", "ray", "runner", "test", "torch", "train", "user"}
)
_ALLOWED_VARIABLES = re.compile(
    r"""(?:CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|GLOO|TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|TORCHELASTIC
        |TRITON|HIP|ROCR|HSA|AMD|ZE|OMP|MKL|CUDATRIAGE)_\w+
    | (?:LOCAL_|GROUP_|NODE_)?(?:RANK|WORLD_SIZE) | PYTHON(?:HASHSEED|UNBUFFERED|FAULTHANDLER)
    | SLURM_(?:JOB_ID|NNODES|NTASKS|PROCID|LOCALID|RESTART_COUNT|ARRAY_TASK_ID)
    | ACCELERATE_(?:MIXED_PRECISION|USE_\w+)""",
    re.VERBOSE,
)
# A one-letter option does not say what it takes, so its value stays only as a number or a path.
_SAYS_NOTHING = re.compile(r"-[^\Wcmu]")
_HARMLESS = re.compile(r"-.*|[\d.,e-]{1,5}|[\w./\\~-]*(?:[/\\][\w.-]*|\.[a-z]{1,5})|cuda|cpu")
_CREDENTIAL_WORD = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CRED")


def redact(report: Report) -> tuple[Report, str]:
    """The report without its secrets, and a sentence that says what is gone."""
    report, pieces_of_data = without_data(report)
    redactor = _Redactor()
    report = _with_safe_commands(report, redactor)
    report = dataclasses.replace(
        report,
        environment={key: redactor.named(key, text) for key, text in report.environment.items()},
        variables=dict(redactor.allowed(report.variables)),
        # As one text, because a private key spans lines.
        excerpt=("\n".join(report.excerpt),) if report.excerpt else (),
    )
    report = redactor.remove_repeats(map_text(report, functools.cache(redactor.text)))
    excerpt = tuple(line for text in report.excerpt for line in text.split("\n"))
    return dataclasses.replace(report, excerpt=excerpt), redactor.account(pieces_of_data)


def _with_safe_commands(report: Report, redactor: "_Redactor") -> Report:
    """Redacts the job's command and that of a fix, also where the next step spells them out."""
    fix, step = report.fix, report.next_step
    old, new = report.command, (fix and fix.command) or ()
    safe = {command: tuple(redactor.arguments(command)) for command in (old, new)}

    def respelled(text: str) -> str:
        for command in sorted(safe, key=len, reverse=True):
            text = text.replace(shell.join(command), shell.join(safe[command]))
        return text

    if fix:  # no view shows the command of a single trial
        changes = tuple(dataclasses.replace(each, command=None) for each in fix.changes)
        fix = dataclasses.replace(fix, command=safe[new] or None, changes=changes)
    return dataclasses.replace(
        report, command=safe[old], fix=fix, next_step=step and map_text(step, respelled)
    )


class _Redactor:
    """Remembers what it removes."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}  # of each secret
        self._users: dict[str, None] = {}  # a set that keeps its order
        self._variables_dropped = 0

    def text(self, text: str) -> str:
        return _HOME.sub(self._anonymous, remove_secrets(text, self._note))

    def named(self, name: str, value: str) -> str:
        kind = kind_of_named(name)
        if kind is None or not value:
            return value
        self._note(kind, value)
        return REDACTED

    def arguments(self, command: tuple[str, ...]) -> Iterator[str]:
        """A secret argument goes whole, even with spaces in it."""
        for before, argument in zip(("", *command), command, strict=False):
            name, equals, value = argument.partition("=")
            takes_value = before.startswith("-") and "=" not in before
            if takes_value and kind_of_named(before) and not argument.startswith("--"):
                yield self.named(before, argument)
            elif _SAYS_NOTHING.fullmatch(before) and not _HARMLESS.fullmatch(argument):
                self._note("unexplained argument", argument)
                yield REDACTED
            elif equals and " " not in name and kind_of_named(name):
                yield f"{name}={self.named(name, value)}"
            else:
                yield argument
        # Others show only beside their neighbours, as in `wandb login KEY`. Once noted, they go
        # with the repeats.
        remove_secrets(" ".join(command), self._note)

    def allowed(self, variables: dict[str, str]) -> Iterator[tuple[str, str]]:
        for name, value in variables.items():
            if _ALLOWED_VARIABLES.fullmatch(name) and not _CREDENTIAL_WORD.search(name):
                yield name, value
            elif self.named(name, value) == value:
                self._variables_dropped += 1

    def remove_repeats(self, report: Report) -> Report:
        """Removes what is known to be secret from places where nothing else marks it so."""
        secrets = [secret for secret in self._kinds if len(secret) in REPEATED_LENGTHS]
        if secrets:
            report = _substitute(report, rf"(?<![^\W_])(?:{_any_of(secrets)})(?![^\W_])", REDACTED)
        users = [user for user in self._users if user not in _COMMON_ACCOUNTS and len(user) <= 64]
        if users:
            name = f"(?:{_any_of(users)})"
            in_path = rf"(?:(?<=[/\\])|(?<=torchinductor_)|(?<=pytest-of-)){name}(?![\w.-])"
            report = _substitute(report, rf"{in_path}|(?<![\w.-]){name}(?=@\w)", USER)
        return report

    def account(self, pieces_of_data: int) -> str:
        kinds = [*self._kinds.values(), *[USER_NAME] * len(self._users)]
        gone = [counted(kinds.count(kind), kind) for kind in sorted(set(kinds))]
        if self._variables_dropped:
            gone.append(counted(self._variables_dropped, "environment variable"))
        if pieces_of_data:
            gone.append(f"{counted(pieces_of_data, 'piece')} of your data")
        if not gone:
            return f"Checked for tokens, keys and user names: none was found. {STAYS}"
        return f"Removed for sharing: {', '.join(gone)}. `--no-redact` keeps everything. {STAYS}"

    def _note(self, kind: str, secret: str) -> None:
        self._kinds.setdefault(secret, kind)

    def _anonymous(self, home: re.Match[str]) -> str:
        name = home["spaced"] or home["name"]
        if name != USER:
            self._users[name] = None
        return (home["windows"] or home["home"]) + USER


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, sorted(texts[:MOST_REPEATED], key=len, reverse=True)))


def _substitute(report: Report, pattern: str, replacement: str) -> Report:
    compiled = re.compile(pattern)
    return map_text(report, lambda text: compiled.sub(replacement, text))
