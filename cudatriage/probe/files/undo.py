"""Undoes a journal once its job has ended, does it over again, and lists what it holds.

Nothing that the job wrote is deleted: it is set aside. Each entry gets a line before its path is
touched, `["undoing", STATE, change]`, and `["undone"]` after, so work that is cut short can go on.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol.pinpoint import FileChange
from .areas import KEPT_FOLDER, files_under
from .caches import is_download
from .journal import (
    REDO_WANTED,
    SETTLED,
    SMALL,
    UNDO_WANTED,
    Action,
    Journal,
    PathState,
    all_processes,
    json_lines,
    state_of,
    writing_descriptor,
)


class Append(NamedTuple):
    offset: int  # the file's length just before; another writer may still have come first
    length: int
    start: str  # its first bytes, one character each


@dataclass
class _Entry:
    path: str
    before: PathState
    open_in: set[str] = field(default_factory=set)  # processes that never said how they left it
    left: set[PathState] = field(default_factory=set)
    marks: set[str] = field(default_factory=set)  # the kinds of its lines
    appends: list[Append] = field(default_factory=list)
    stage: str = "written"  # then "undoing" and "undone"
    after: PathState = field(default_factory=PathState)
    change: Any = None

    def read(self, kind: str, *details: Any) -> None:
        if kind in ("opened", "left"):
            self.stage = "written"
            self.open_in = (
                self.open_in | {details[0]} if kind == "opened" else self.open_in - {details[0]}
            )
            self.left.update(PathState(*state) for state in details[1:])
        elif kind in ("undoing", "undone"):
            self.stage = kind
            self.after, self.change = (
                (PathState(*details[0]), details[1]) if details else (self.after, self.change)
            )
        elif kind == "appended":
            self.appends.append(Append(*details))
        self.marks.add(kind)

    @property
    def uncovered(self) -> bool:
        """An earlier release could not keep its original."""
        return "uncovered" in self.marks

    @property
    def was_only_appended_to(self) -> bool:
        """It is still the same file, and each of the job's writes to it is known."""
        is_same = self.before.kind == "absent" or self.after.inode == self.before.inode
        is_same &= self.after.size >= self.before.size
        is_followed = self.marks & {"followed", "edited", "claimed"} == {"followed"}
        return is_followed and is_same and self.after.kind == "file"

    @property
    def is_the_jobs(self) -> bool:
        return bool(self.open_in) or any(map(self.after.matches, self.left))


def journals_in(run_dir: str) -> list[Journal]:
    """Newest first: undone in this order, the oldest originals end up in place."""
    folders = glob.glob(os.path.join(glob.escape(run_dir), KEPT_FOLDER, "*"))
    found = [Journal(run_dir, os.path.basename(folder)) for folder in folders]
    return sorted(found, key=lambda journal: -os.path.getmtime(journal.areas.root))


def undo(journal: Journal, force: bool = False) -> None:
    """With `force`, an original goes back even where someone else has changed its path since."""
    journal.mark(UNDO_WANTED)
    chosen = []
    for entry in _entries(journal):
        forced = force and os.path.lexists(journal.areas.place("before", entry.path))
        if entry.stage == "written" and _undo_shared_appends(journal, entry):
            continue
        is_wanted = forced or (entry.is_the_jobs and not _is_in_use(entry))
        if entry.stage == "written" and not entry.uncovered and is_wanted:
            journal.add_line(entry.path, "undoing", entry.after, entry.change)
            entry.stage = "undoing"
        if entry.stage == "undoing":
            chosen.append(entry)
    for entry in reversed(chosen):  # a folder's contents before the folder
        with contextlib.suppress(OSError):  # the report lists what could not be moved
            _clear(journal, entry)
    for entry in chosen:
        with contextlib.suppress(OSError):
            _put_back(journal, entry)
    drop_unneeded(journal)


def _undo_shared_appends(journal: Journal, entry: _Entry) -> bool:
    """Where another process has appended too, take out only the job's own bytes."""
    path, start = entry.path, entry.before.size
    is_shared = entry.after.size - start > sum(each.length for each in entry.appends)
    if not (entry.was_only_appended_to and is_shared):
        return False
    with contextlib.suppress(OSError):
        _take_out(path, start, entry.appends, journal.areas.make_place("appended", path))
        journal.add_line(path, "undoing", entry.after, "appended" if entry.appends else None)
        journal.add_line(path, "shared")
        journal.add_line(path, "undone")
        os.unlink(journal.areas.place("before", path))
    return True


def _is_in_use(entry: _Entry) -> bool:
    """Whether a process is writing to it still, such as another job to a shared database."""
    if entry.after.kind != "file" or not entry.change or entry.was_only_appended_to:
        return False
    others = (each for each in all_processes() if each != os.getpid())
    return writing_descriptor(entry.path, others) is not None


def finish_undoing_beside(journal: Journal) -> None:
    """Runs A and B both overwrite a file, and A ends first, so it has to leave B's version alone.

    Undoing B brings back A's version, and only now can A put back the original.
    """
    pattern = os.path.join(glob.escape(os.path.dirname(journal.run_dir)), "*", KEPT_FOLDER, "*")
    mine = {entry.path for entry in _entries(journal)}
    for flag in sorted(glob.glob(os.path.join(pattern, UNDO_WANTED)), key=os.path.getmtime)[::-1]:
        root = os.path.dirname(flag)
        other = Journal(os.path.dirname(os.path.dirname(root)), os.path.basename(root))
        if other.key != journal.key and not mine.isdisjoint(other.areas.originals()):
            undo(other)


def redo(journal: Journal) -> None:
    """Bring back what `undo` set aside, through the journal, as if the job did it again."""
    entries = [entry for entry in _entries(journal) if entry.stage == "undone" and entry.change]
    entries = [entry for entry in entries if _is_as_before(entry) or "shared" in entry.marks]
    for step, order in ((_append_again, 1), (_remove_again, -1), (_write_again, 1)):
        for entry in entries[::order]:
            with contextlib.suppress(OSError):
                step(journal, entry)
    journal.note_finished()
    journal.mark(UNDO_WANTED, False)
    journal.mark(REDO_WANTED, False)
    journal.areas.prune()


def drop_unneeded(journal: Journal) -> None:
    """Let go of what was kept for a file that nobody changed, or that has only been added to."""
    for entry in _entries(journal):
        kept, is_untouched = journal.areas.place("before", entry.path), "opened" not in entry.marks
        with contextlib.suppress(OSError):
            if entry.stage == "written" and _was_never_opened(entry):
                os.replace(kept, entry.path)
            elif entry.stage == "written" and (
                entry.change is None
                or entry.was_only_appended_to
                or (is_untouched and _has_only_grown(kept, entry.path))
            ):
                if is_untouched:
                    os.unlink(journal.areas.named_for("journal", entry.path))
                os.unlink(kept)
    journal.mark(SETTLED)
    journal.areas.prune()


def _was_never_opened(entry: _Entry) -> bool:
    """The empty file that was put there for the job to overwrite is untouched: its call failed."""
    before, now = entry.before, entry.after
    return (
        now.kind == before.kind == "file"
        and now.size == 0 < before.size
        and (now.mtime == before.mtime and now.inode != before.inode)
    )


def _has_only_grown(copy: str, path: str) -> bool:
    with open(copy, "rb") as before, open(path, "rb") as now:
        blocks = iter(lambda: before.read(SMALL), b"")
        return all(block == now.read(len(block)) for block in blocks)


def changes(journal: Journal, attempt: int = 1) -> Iterator[FileChange]:
    for entry in _entries(journal):
        outcome: Any = "undone" if entry.stage == "undone" else "kept"
        if outcome == "kept" and journal.is_marked(UNDO_WANTED):
            is_foreign = entry.stage == "written" and not entry.uncovered
            outcome = "left-alone" if is_foreign else "not-undone"
        areas = ("written", "appended") if outcome == "undone" else ("before",)
        places = (journal.areas.place(area, entry.path) for area in areas)
        other = next((p for p in places if os.path.isfile(p) or os.path.islink(p)), None)
        # A new folder that still holds a download, say, is no news.
        if entry.change and not (outcome == "not-undone" and entry.after.kind == "folder"):
            yield FileChange(entry.path, entry.change, outcome, attempt, other)


def _entries(journal: Journal) -> list[_Entry]:
    """In order of their paths, so that a folder comes before its contents."""
    entries = {}
    for file in files_under(os.path.join(journal.areas.root, "journal")):
        with contextlib.suppress(ValueError, TypeError):
            (_, path, before), *lines = json_lines(file)
            entries[path] = _Entry(path, PathState(*before))
            for line in lines:
                entries[path].read(*line)
    if _adopt_new_files(journal, entries):
        return _entries(journal)
    spared = set(journal.listed("spared"))
    entries = {path: entry for path, entry in entries.items() if not _is_spared(entry, spared)}
    for entry in entries.values():
        if entry.stage == "written":
            entry.after = state_of(entry.path)
            entry.change = _change(journal, entry)
    # A change through one name of a hard-linked file shows under its other names too.
    known = {state for entry in entries.values() for state in entry.left}
    known |= {entry.after for entry in entries.values() if entry.open_in}
    for entry in entries.values():
        if entry.after.kind == "file" and entry.after in known:
            entry.left.add(entry.after)
    return [entries[path] for path in sorted(entries) if entries[path].before.kind != "other"]


def _is_spared(entry: _Entry, spared: set[str]) -> bool:
    """A new download or temporary file stays. What was there before is never spared."""
    if entry.before.kind != "absent":
        return False
    parts = entry.path.split(os.sep)
    trees = (os.sep.join([*parts[:end], ""]) for end in range(2, len(parts) + 1))
    return entry.path in spared or is_download(entry.path) or not spared.isdisjoint(trees)


def _adopt_new_files(journal: Journal, entries: dict[str, _Entry]) -> bool:
    """Give an entry to what an unseen program has made beneath a claimed path."""
    tops = (e.path for e in entries.values() if "claimed" in e.marks and e.stage == "written")
    found = {path for top in tops for path in files_under(top, True) if not journal.holds(path)}
    new = found - entries.keys() if not journal.is_marked(SETTLED) else set()
    return journal.adopt(dict.fromkeys(new, PathState()))


def _change(journal: Journal, entry: _Entry) -> str | None:
    before, now, kept = entry.before, entry.after, journal.areas.place("before", entry.path)
    if "absent" in (before.kind, now.kind):
        return (
            None if before.kind == now.kind else "created" if before.kind == "absent" else "removed"
        )
    if now.kind == before.kind == "folder":
        return None if now.mode == before.mode else "changed"
    if now.kind == before.kind == "file" and (
        entry.was_only_appended_to or not os.path.exists(kept) or os.path.samefile(kept, entry.path)
    ):
        grew = now.size > before.size and not entry.uncovered
        return "appended" if grew else None if now.matches(before) else "changed"
    if not now.matches(before):
        return "changed"
    # Two files can be alike in size and time: a clock is coarse, and `cp -p` copies the time.
    is_same = now.inode == before.inode if now.size > SMALL else _same_content(kept, entry.path)
    return None if is_same else "changed"


def _same_content(one: str, other: str) -> bool:
    if os.path.islink(one) and os.path.islink(other):
        return os.readlink(one) == os.readlink(other)
    filecmp.clear_cache()
    return os.path.isfile(one) and filecmp.cmp(one, other, shallow=False)


def _clear(journal: Journal, entry: _Entry) -> None:
    """Take away what is in the original's place."""
    path, now, kept = entry.path, state_of(entry.path), journal.areas.place("before", entry.path)
    has_kept = entry.before.kind in ("file", "link") and os.path.lexists(kept)
    if now.kind == "folder" != entry.before.kind:
        os.rmdir(path)  # which fails, rightly, if it holds a file that is not the job's
    elif has_kept and (
        entry.change is None or entry.was_only_appended_to or now.inode == os.lstat(kept).st_ino
    ):
        os.unlink(kept)
    elif now.kind in ("file", "link") and (has_kept or entry.before.kind in ("absent", "folder")):
        journal.areas.set_aside(path, "written", path)


def _put_back(journal: Journal, entry: _Entry) -> None:
    path, before, kept = entry.path, entry.before, journal.areas.place("before", entry.path)
    if before.kind == "folder" and entry.change:
        os.makedirs(path, exist_ok=True)
        os.chmod(path, before.mode)
    elif before.kind in ("file", "link") and os.path.lexists(kept):
        if os.path.lexists(path):
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(kept, path)
    now = state_of(path)
    is_as_it_should_be = "in-use" in entry.marks or before.kind != "file" or now.matches(before)
    if now.kind != before.kind or (not is_as_it_should_be and now.size < before.size):
        return
    if not is_as_it_should_be:
        if now.size > before.size:
            _set_tail_aside(path, before.size, journal.areas.make_place("appended", path))
        os.chmod(path, before.mode)
        os.utime(path, ns=(before.mtime, before.mtime))
    journal.add_line(path, "undone")


def _set_tail_aside(path: str, length: int, aside: str) -> None:
    with open(path, "r+b") as whole:
        with open(aside, "wb") as tail:
            whole.seek(length)
            shutil.copyfileobj(whole, tail)
        whole.truncate(length)


def _is_as_before(entry: _Entry) -> bool:
    now = state_of(entry.path)
    return now.matches(entry.before) or now.kind == entry.before.kind == "link"


def _append_again(journal: Journal, entry: _Entry) -> None:
    aside = journal.areas.place("appended", entry.path)
    with open(aside, "rb") as tail, open(entry.path, "ab") as whole:
        shutil.copyfileobj(tail, whole)
    os.unlink(aside)


def _remove_again(journal: Journal, entry: _Entry) -> None:
    aside = journal.areas.place("written", entry.path)
    is_replaced = entry.after.kind in ("file", "link") and os.path.lexists(aside)
    if entry.before.kind != "absent" and (is_replaced or entry.before.kind != entry.after.kind):
        journal.touch(entry.path, Action.REPLACE)
        (os.rmdir if entry.before.kind == "folder" else os.unlink)(entry.path)


def _write_again(journal: Journal, entry: _Entry) -> None:
    path, after, aside = entry.path, entry.after, journal.areas.place("written", entry.path)
    journal.add_line(path, "opened", "redo")
    if after.kind == "folder":
        os.makedirs(path, exist_ok=True)
    elif after.kind != "absent" and not os.path.lexists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(aside, path)
    if after.kind in ("file", "folder"):
        os.chmod(path, after.mode)
        os.utime(path, ns=(after.mtime, after.mtime))
    journal.add_line(path, "left", "redo", state_of(path))


def _take_out(path: str, original_size: int, appends: list[Append], aside: str) -> None:
    """Takes the job's rows out of a file that another process has appended to as well.

    Say that the file held `old`, the job appended `scan 1` and `scan 2`, and another job put `real`
    between them. The file is left with `old` and `real`, and the other two rows are set aside. It
    is changed in place, since the other process may have it open.
    """
    with open(path, "r+b", buffering=0) as whole:
        whole.seek(original_size)
        tail = whole.readall()
        own, others = _parted(
            tail, [each._replace(offset=each.offset - original_size) for each in appends]
        )
        if not own:
            return
        with open(aside, "ab") as out:
            out.write(own)
        late = whole.readall()
        whole.seek(original_size)
        whole.write(others + late)
        os.ftruncate(whole.fileno(), original_size + len(others) + len(late))


def _parted(tail: bytes, appends: list[Append]) -> tuple[bytes, bytes]:
    """The job's bytes, and all the others."""
    lengths: dict[int, int] = {}
    for each in appends:
        start = each.start.encode("latin-1")
        at = tail.find(start, max(0, each.offset))
        while at in lengths:  # two ranks wrote the same row at once
            at = tail.find(start, at + lengths[at])
        if at >= 0 and each.length:
            lengths[at] = each.length
    own, others, end = [], [], 0
    for at, length in sorted(lengths.items()):
        if at >= end:
            others.append(tail[end:at])
            own.append(tail[at : at + length])
            end = at + length
    return b"".join(own), b"".join([*others, tail[end:]])
