"""Copies files before a program starts, where the system will not announce what it changes."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
from collections.abc import Iterable, Iterator

from .areas import ELSEWHERE, files_under
from .caches import is_download, is_regenerated
from .journal import Journal

MOST_TARGET_FILES = 50_000
MOST_NEARBY_FILES, MOST_NEARBY_BYTES = 2000, 2 << 30
MOST_IN_A_FOLDER = 500  # more than that is a dataset, which jobs only read
_NO_RESULTS_INSIDE = (".git", ".cudatriage", ELSEWHERE, "site-packages", "node_modules")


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
