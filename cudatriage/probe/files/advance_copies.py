"""Copies files before a program starts, where the system will not announce what it changes.

The command, and the shell scripts that it runs, are read for the paths that it will change. From

    OUT=runs/a; rm -rf "$OUT"; python train.py > train.log; cp "$OUT"/*.pt release/

that gives `runs/a`, `train.log` and `release`. Python's own arguments are left out, since the probe
hears of what a Python writes. On any system, it also finds the uploads, which nothing can undo.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .areas import ELSEWHERE, files_under
from .caches import is_download, is_regenerated
from .journal import Journal

MOST_TARGET_FILES = 50_000
MOST_NEARBY_FILES, MOST_NEARBY_BYTES = 2000, 2 << 30
MOST_IN_A_FOLDER = 500  # more than that is a dataset, which jobs only read
_NO_RESULTS_INSIDE = (".git", ".cudatriage", ELSEWHERE, "site-packages", "node_modules")
MOST_SCRIPT_BYTES = 1 << 20
MOST_NESTED = 4
_SHELLS = frozenset("sh bash zsh dash ksh cmd powershell pwsh source .".split())
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".bat", ".cmd", ".ps1")
_CHANGE_EVERY_OPERAND = frozenset(
    """rm rmdir unlink shred mv mkdir touch truncate tee sed gzip gunzip xz zstd bzip2 zip sqlite3
    del erase rd md ren move remove-item move-item""".split()
)
_CHANGE_THE_LAST = frozenset("cp ln rsync scp install copy xcopy copy-item".split())
_UPLOADERS = frozenset("aws gsutil gcloud azcopy az s3cmd s5cmd rclone scp rsync".split())
_REMOTE_PLACE = re.compile(r"\w+://|[\w.@*-]{2,}:|\*:")  # as in `s3://bucket` and `host:runs`
_ONLY_READS = frozenset("ls lsd lsf du cat stat size presign".split())
_CHANGES_ITS_SOURCE = frozenset("rm rb mv del delete purge move remove upload upload-batch".split())
_SKIPPED_WORDS = frozenset("if then elif else do while ! { export local exec time nohup".split())
_OUTPUT_OPTION = re.compile(r"-[oO]|--?out[\w-]*|of|-c\w*f|--target-directory")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?[-=]([^}]*))?\}|\$(\w+)|%(\w+)%")
_DESCRIPTORS = re.compile(r"\d?>&[\d-]|\s\d(?=>)")  # as in `2>&1` and `2>errors`
_SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`")


def copy_targets(journal: Journal, targets: Iterable[str]) -> None:
    """Keep all that lies at or under these paths, and count any change there as the job's.

    Raises OSError, naming the path, where that cannot be done.
    """
    for target in targets:
        top = os.path.realpath(target)
        if is_regenerated(top) or journal.is_claimed(top):
            continue
        inside = (path for path in files_under(top, True) if not journal.holds(path))
        paths = list(itertools.islice(inside, MOST_TARGET_FILES))
        try:
            if len(paths) == MOST_TARGET_FILES:
                raise OSError(errno.EFBIG, f"it holds over {MOST_TARGET_FILES:,} files")
            for path in (top, *paths):
                journal.keep_copy(path)
                journal.note_unseen_writer(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, target) from None
        journal.claim(top)


def copy_nearby(journal: Journal, places: Iterable[str]) -> None:
    """Keep the files nearest to these places, up to a budget, in case native code changes them."""
    room = MOST_NEARBY_BYTES
    for path in itertools.islice(_nearest_first(journal, places), MOST_NEARBY_FILES):
        with contextlib.suppress(OSError):
            size = os.path.getsize(path)
            if size <= room and not os.path.lexists(journal.areas.place("before", path)):
                room -= size
                journal.keep_copy(path)


def _nearest_first(journal: Journal, places: Iterable[str]) -> Iterator[str]:
    waiting = collections.deque(map(os.path.realpath, places))
    run_dir = os.path.realpath(journal.run_dir)
    while waiting:
        path = waiting.popleft()
        if path == run_dir or is_regenerated(path) or is_download(path):
            continue
        if os.path.isfile(path):
            yield path
        elif os.path.basename(path) not in _NO_RESULTS_INSIDE:
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                found = list(itertools.islice(entries, MOST_IN_A_FOLDER))
                names = {entry.name for entry in found}
                if len(found) < MOST_IN_A_FOLDER and "pyvenv.cfg" not in names:
                    waiting += sorted(entry.path for entry in found if not entry.is_symlink())


class Changes(NamedTuple):
    paths: list[str]  # which need not exist yet
    uploads: list[str]  # the programs that change something on another machine


def changes_by(command: Sequence[str], folder: str, variables: Mapping[str, str]) -> Changes:
    reader = _CommandReader(folder, variables)
    return Changes(list(reader.program(list(command), MOST_NESTED)), reader.uploads)


class _CommandReader:
    def __init__(self, folder: str, variables: Mapping[str, str]) -> None:
        self._folder, self._variables = folder, dict(variables)
        self.uploads: list[str] = []

    def program(self, words: list[str], depth: int) -> Iterator[str]:
        if not words:
            return
        name, rest = re.sub(r"\.exe$", "", os.path.basename(words[0]).lower()), words[1:]
        operands = [word for word in rest if not word.startswith("-")]
        if name in _SHELLS or name.endswith(_SCRIPT_SUFFIXES):
            yield from self._shell(rest if name in _SHELLS else words, depth)
        elif name == "cd" and operands and "*" not in operands[0]:
            self._folder = os.path.join(self._folder, os.path.expanduser(operands[0]))
        elif name in _UPLOADERS and _is_upload(rest):
            self.uploads.append(name)
        elif name in _CHANGE_EVERY_OPERAND:
            yield from self._paths(operands)
        elif name in _CHANGE_THE_LAST:
            yield from self._paths(operands[-1:])
        elif not name.startswith(("python", "torchrun", "accelerate", "deepspeed")):
            parts = [part for word in rest for part in word.split("=", 1)]
            pairs = zip(parts, parts[1:])
            yield from self._paths([path for key, path in pairs if _OUTPUT_OPTION.fullmatch(key)])

    def _shell(self, words: list[str], depth: int) -> Iterator[str]:
        for at, word in enumerate(words if depth else ()):
            path = os.path.join(self._folder, word)
            if re.fullmatch(r"(?i)-[a-z]*c|/c|-command", word):
                yield from self._script(" ".join(words[at + 1 :]), depth - 1)
                return
            if os.path.isfile(path):
                self._variables.update((str(n), each) for n, each in enumerate(words[at:]))
                with open(path, encoding="utf-8", errors="replace") as script:
                    yield from self._script(script.read(MOST_SCRIPT_BYTES), depth - 1)
                return

    def _script(self, text: str, depth: int) -> Iterator[str]:
        for line in _SUBSTITUTION.sub("*", text.replace("\\\n", " ")).splitlines():
            words: list[str] = []
            tokens = iter([*_tokens(line), ";"])
            for token in tokens:
                if re.fullmatch(r"&?>+\|?", token):
                    yield from self._paths([self._expanded(next(tokens))])
                elif re.fullmatch(r"[;&|()]+", token):
                    yield from self.program(words, depth)
                    words = []
                elif not words and re.match(r"\w+=", token):
                    name, _, value = token.partition("=")
                    self._variables[name] = self._expanded(value)
                elif words or token not in _SKIPPED_WORDS:
                    words.append(self._expanded(token))

    def _expanded(self, word: str) -> str:
        """A variable that is not known stands for any name."""

        def value(found: re.Match[str]) -> str:
            return self._variables.get(found[1] or found[3] or found[4]) or found[2] or "*"

        return _VARIABLE.sub(value, word)

    def _paths(self, words: list[str]) -> Iterator[str]:
        for word in filter(None, words):
            path = os.path.abspath(os.path.join(self._folder, os.path.expanduser(word)))
            yield from glob.glob(path) if "*" in word or "?" in word else [path]


def _is_upload(words: list[str]) -> bool:
    """A removal, or a copy whose last remote place has no local one straight after it."""
    remote = [at for at, word in enumerate(words) if _REMOTE_PLACE.match(word)]
    after = words[remote[-1] + 1 :] if remote else []
    is_target = bool(remote) and (not after or after[0].startswith("-"))
    return (is_target and not _ONLY_READS & set(words)) or bool(_CHANGES_ITS_SOURCE & set(words))


def _tokens(line: str) -> list[str]:
    lexer = shlex.shlex(_DESCRIPTORS.sub(" ", line), posix=True, punctuation_chars=True)
    lexer.wordchars += "${}%:+,@"
    if os.name == "nt":
        lexer.escape, lexer.wordchars = "", lexer.wordchars + "\\"
    try:
        return list(lexer)
    except ValueError:  # a quotation that goes on in the next line
        return line.split()
