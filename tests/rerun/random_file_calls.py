"""`random_file_calls.py FOLDER FIRST LAST [listener]`: the journal against seeded file calls.

It is a program of its own because an audit hook, once added, cannot be taken away.
"""

import collections
import contextlib
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

from cudatriage.probe.files import areas, journal, undo
from cudatriage.probe.files.interception import FileInterceptor
from cudatriage.probe.legacy.file_events import announce_file_calls

NAMES = ["a", "b", "c", "d/a", "d/b", "d", "e", "e/d", "e/d/a", "e/b"]
listeners = collections.defaultdict(lambda: lambda *arguments: None)
if hasattr(sys, "addaudithook"):
    sys.addaudithook(lambda event, arguments: event in listeners and listeners[event](*arguments))
else:
    announce_file_calls(listeners)


def write(path, mode, data):
    with open(path, mode) as out:
        out.write(data)


def call(chance, hard_links):
    one, other = chance.sample(NAMES, 2)
    data = bytes(chance.choices(range(256), k=chance.choice([0, 3, 20])))
    calls = [
        *(
            lambda mode=mode: write(one, mode, data)
            for mode in ("wb", "wb", "ab", "ab", "r+b", "xb")
        ),
        lambda: os.remove(one),
        lambda: os.rename(one, other),
        lambda: os.replace(one, other),
        lambda: os.makedirs(one),
        lambda: os.rmdir(one),
        lambda: shutil.rmtree(one),
        lambda: shutil.copy2(one, other),
        lambda: os.truncate(one, 2),
        lambda: os.chmod(one, 0o750),
        lambda: os.symlink(os.path.relpath(one, os.path.dirname(other) or "."), other),
        *[lambda: os.path.islink(one) or os.link(one, other)] * hard_links,
    ]
    with contextlib.suppress(OSError):
        chance.choice(calls)()


def tree(with_times=True):
    found = {}
    for parent, folders, files in os.walk("."):
        for path in (Path(parent, name) for name in folders + files):
            facts = path.lstat()
            if path.is_symlink():
                found[path] = os.readlink(path)
            elif path.is_dir():
                found[path] = facts.st_mode
            else:
                found[path] = facts.st_mode, path.read_bytes(), with_times and facts.st_mtime_ns
    return found


def run_job(folder, seed, interceptor):
    (folder / "w/w").mkdir(parents=True)  # deep, as a link that is moved may then point upwards
    os.chdir(folder / "w/w")
    chance, hard_links = random.Random(seed), seed % 3 == 0
    for _ in range(40):
        call(chance, hard_links=False)
    start = tree()

    def job():
        for _ in range(chance.choice([3, 12, 40])):
            call(chance, hard_links)

    if interceptor and "listener" in sys.argv:
        from cudatriage.runner.file_listener import FileListener

        with FileListener(interceptor.journal) as listener:
            listener.start(job)
        return start
    listeners.update(interceptor.listeners if interceptor else {})
    job()
    if interceptor and seed % 5:  # or else it was killed
        interceptor.note_finished()
    listeners.clear()
    return start


def undo_but_die(kept, renames):
    allowed = [os.rename] * renames
    dying = mock.patch("os.rename", lambda *paths: allowed.pop()(*paths))
    with dying, contextlib.suppress(IndexError):
        undo.undo(kept)


def check(folder, seed):
    run_job(folder / "plain", seed, None)
    plain = tree(with_times=False)
    (folder / "run").mkdir()
    kept = journal.Journal(str(folder / "run"), "x-1")
    start = run_job(folder / "job", seed, FileInterceptor(journal.Journal(kept.run_dir, kept.key)))
    # A write to a hard-linked file reaches only the name that it is made through.
    assert seed % 3 == 0 or tree(with_times=False) == plain, "the job's own result changed"
    end = tree(with_times=False)
    undo.undo(kept)
    assert tree() == start, "not undone"
    assert {change.outcome for change in undo.changes(kept)} <= {"undone"}, "wrongly listed"
    undo.redo(kept)
    assert tree(with_times=False) == end, "not done again"
    undo_but_die(kept, renames=seed % 4)
    undo.undo(kept)
    assert tree() == start, "not undone a second time"


if __name__ == "__main__":
    journal.SMALL = undo.SMALL = 8  # so that files of 20 bytes are kept as large ones are
    for seed in range(*map(int, sys.argv[2:4])):
        try:
            # Every seventh runs as if on a file system that has no hard links.
            with mock.patch.object(areas, "_link", areas._link if seed % 7 else lambda *_: False):
                check(Path(sys.argv[1], str(seed)), seed)
        except AssertionError as error:
            print(f"seed {seed}: {error}")
    print("done")
