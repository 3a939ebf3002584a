"""The run folder: a copy of the probe, each process's records, the job's output and the report."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cudatriage.errors import TriageError
from cudatriage.facts.run_facts import Ending
from cudatriage.files import write_atomically
from cudatriage.probe.files.areas import KEPT_FOLDER
from cudatriage.probe.protocol.records import RECORDS_FOLDER
from cudatriage.probe.protocol.settings import FORMAT

MARKER = "cudatriage.json"
DEFAULT_PARENT = ".cudatriage"
PACKAGE = "_cudatriage_probe"  # by this name its frames are told from the user's
PROBE_SOURCE = Path(__file__).parent.parent / "probe"
ROOM_FOR_THE_JOB = 2 << 30
OWN_NAMES = (RECORDS_FOLDER, "probe", "job-output", KEPT_FOLDER, "report.json", "report.html")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def records(self) -> Path:
        return self.path / RECORDS_FOLDER

    @property
    def output(self) -> Path:
        return self.path / "job-output"

    def save_ending(self, key: str, ending: Ending) -> None:
        """Saves how an attempt ended, since its records hold no exit status."""
        with contextlib.suppress(OSError):
            write_atomically(self.output / f"{key}.json", json.dumps(dataclasses.asdict(ending)))

    def saved_ending(self, key: str) -> Ending | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.output / f"{key}.json").read_bytes(), type=Ending)
        return None

    @classmethod
    def holding(cls, path: Path) -> RunFolder | None:
        """The run folder that `path` is, or of which it is one job's records."""
        path = Path(os.path.abspath(path))
        candidates = [path, path.parent.parent] if path.parent.name == RECORDS_FOLDER else [path]
        found = (cls(folder) for folder in candidates if (folder / MARKER).is_file())
        return next(found, None) if path.is_dir() else None

    @classmethod
    def at(cls, path: Path) -> RunFolder:
        """Make or reuse the folder that the user named. Raises OSError if it cannot be written."""
        folder = cls(Path(os.path.abspath(path)))
        if os.pathsep in str(folder.path).removeprefix(folder.path.drive):
            raise TriageError(f"{path} cannot go on PYTHONPATH: its path holds '{os.pathsep}'")
        if path.exists() and not path.is_dir():
            raise TriageError(f"cannot use {path} as the run folder: it is a file")
        # Looked at first: another node may be making the same folder, marker before all else.
        taken = [name for name in OWN_NAMES if (path / name).exists()]
        if (path / MARKER).exists():
            folder.check_format()
        elif taken:
            raise TriageError(f"will not use {path} as the run folder: it has its own {taken[0]}")
        else:
            folder._create()
        folder.records.mkdir(exist_ok=True)
        return folder

    @classmethod
    def fresh(cls, parent: Path) -> RunFolder:
        """A new folder under `parent`, named for the time."""
        if os.pathsep in str(parent.absolute()).removeprefix(parent.absolute().drive):
            raise OSError(0, f"its path holds '{os.pathsep}', so it cannot go on PYTHONPATH")
        parent.mkdir(exist_ok=True)
        path = parent / time.strftime("%Y-%m-%dT%H%M%S")
        try:
            path.mkdir()
        except FileExistsError:
            path = Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=parent))
        return cls.at(path)

    def _create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.iterdir()):  # never hide the user's own files from git
            (self.path / ".gitignore").write_text("*\n", encoding="utf-8")
        write_atomically(self.path / MARKER, json.dumps({"format": FORMAT}) + "\n")

    def check_format(self) -> None:
        try:
            version = json.loads((self.path / MARKER).read_bytes())["format"]
            newer = version > FORMAT
        except (ValueError, KeyError, TypeError):
            raise TriageError(f"{self.path / MARKER} is damaged: it names no format") from None
        if newer:
            raise TriageError(
                f"the run folder {self.path} has format {version} and this cudatriage reads up "
                f"to {FORMAT}: upgrade cudatriage"
            )

    def install_probe(self, spare_dir: str | None = None) -> Path:
        """Copy the probe in, and return the folder that goes on PYTHONPATH.

        If the disk is nearly full, the copy goes to `spare_dir`.
        A copy is named for its contents and never changed, since a job may be running from it.
        """
        folders = _probe_folders()
        digest = hashlib.sha256(b"".join(t for each in folders.values() for t in each.values()))
        parent = Path(spare_dir) if spare_dir and is_nearly_full(self.path) else self.path
        home = parent / "probe" / digest.hexdigest()[:8]
        if not home.exists():
            draft = home.with_name(f"draft-{os.urandom(6).hex()}")
            try:
                for name, sources in folders.items():
                    _copy_with_bytecode(sources, PROBE_SOURCE / name, draft / PACKAGE / name)
                draft.rename(home)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                if not home.exists():  # else another node got there first
                    raise
        return home / PACKAGE / "startup" / "site"


def is_nearly_full(folder: Path) -> bool:
    """Whether what we write there could take the room that the job's next checkpoint needs."""
    try:
        return shutil.disk_usage(folder).free < ROOM_FOR_THE_JOB
    except OSError:
        return False


def _probe_folders() -> dict[str, dict[str, bytes]]:
    """Reads the probe's source files, by folder and name."""
    folders = {}
    for folder, _, names in sorted(os.walk(PROBE_SOURCE)):
        if sources := sorted(name for name in names if name.endswith((".py", ".sh"))):
            texts = {name: Path(folder, name).read_bytes() for name in sources}
            folders[os.path.relpath(folder, PROBE_SOURCE)] = texts
    return folders


def _copy_with_bytecode(sources: dict[str, bytes], original: Path, copy: Path) -> None:
    """Writes one folder. A job on our own version of Python is spared compiling it."""
    (copy / "__pycache__").mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (copy / name).write_bytes(text)
        with contextlib.suppress(OSError):
            modified = os.stat(f"{original}/{name}").st_mtime_ns  # which the bytecode records
            os.utime(f"{copy}/{name}", ns=(modified, modified))
            cached = f"__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc"
            shutil.copyfile(f"{original}/{cached}", f"{copy}/{cached}")
