"""Where an attempt keeps the versions of a file that are not in place.

    kept/KEY/before/PATH     what was at /PATH before the attempt
    kept/KEY/written/PATH    what the attempt left at /PATH, once that is undone
    kept/KEY/appended/PATH   the same, for what it only added to the end
    kept/KEY/earlier/PATH    an original that another process has replaced since
    kept/KEY/stores/HASH     names a like folder on another file system

A file gets here by one link or rename, so it has a name at whatever moment a process is killed.
Imports are late, since every Python process of the job loads this module.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

KEPT_FOLDER = "kept"
ELSEWHERE = ".cudatriage-kept"
CLAIM_SECONDS = 30.0
SPARSE_BYTES = 1 << 24


class Areas:
    def __init__(self, run_dir: str, key: str) -> None:
        self.root = os.path.join(os.path.realpath(run_dir), KEPT_FOLDER, key)
        self._run_dir, self._key = run_dir, key

    def place(self, area: str, path: str) -> str:
        """Where `path` goes in an area: on its own file system, so that it need not be copied."""
        drive, rest = os.path.splitdrive(path)
        mirrored = (
            drive.replace(":", "").replace("\\", "%") + rest if drive else rest.lstrip(os.sep)
        )
        return os.path.join(self._store_for(path), area, mirrored)

    def make_place(self, area: str, path: str) -> str:
        store, place = self._store_for(path), self.place(area, path)
        if store != self.root and store not in self.stores():
            os.makedirs(os.path.join(self.root, "stores"), exist_ok=True)
            with open(self.named_for("stores", store), "wb") as out:
                out.write(os.fsencode(store))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def draft(self, path: str) -> str:
        """An unused name on the file system of `path`."""
        return self.make_place("drafts", os.path.join(os.path.dirname(path), os.urandom(6).hex()))

    def named_for(self, folder: str, path: str) -> str:
        import hashlib

        return os.path.join(self.root, folder, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])

    def paths_named_in(self, folder: str) -> Iterator[str]:
        for file in files_under(os.path.join(self.root, folder)):
            with contextlib.suppress(OSError), open(file, "rb") as text:
                path = os.fsdecode(text.read())
                if self.named_for(folder, path) == file:  # half of a path would name another
                    yield path

    def stores(self) -> list[str]:
        return [self.root, *self.paths_named_in("stores")]

    def originals(self) -> Iterator[str]:
        """The paths that have a version in `before/`."""
        for top in (os.path.join(store, "before") for store in self.stores()):
            for name in (os.path.relpath(file, top) for file in files_under(top)):
                drive, _, rest = name.partition(os.sep)
                drive = drive.replace("%", "\\") if "%" in drive else drive + ":"
                yield drive + os.sep + rest if os.name == "nt" else os.sep + name

    def lie_inside(self, folder: str) -> bool:
        return any(store.startswith(os.path.join(folder, "")) for store in self.stores())

    def set_aside(self, file: str, area: str, path: str) -> None:
        """Move a version of `path` into an area, beside any that is there already."""
        aside = self.make_place(area, path)
        while os.path.lexists(aside):
            aside += "~"
        os.rename(file, aside)

    def prune(self) -> None:
        for store in self.stores():
            folders = [folder for folder, _, _ in os.walk(store, topdown=False)]
            for folder in [*folders, os.path.dirname(store)]:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def link(self, path: str, may_move: bool) -> bool:
        """Keep an original without copying it. False where only a copy will do."""
        kept = self.make_place("before", path)
        if os.path.islink(path):
            with contextlib.suppress(FileExistsError):  # another rank was quicker
                os.symlink(os.readlink(path), kept)
            return True
        return _link(path, kept) or (may_move and _move_leaving_blank(path, kept))

    def copy(self, path: str, name: str) -> None:
        """The copy gets its name only once it is whole, and never takes the last of the disk."""
        import shutil

        draft = self.draft(path)
        facts = os.stat(path)
        used = min(facts.st_size, 512 * getattr(facts, "st_blocks", facts.st_size))
        if 2 * used > shutil.disk_usage(os.path.dirname(draft)).free:
            raise OSError(errno.ENOSPC, "there is no room for a copy")
        try:
            is_sparse = facts.st_size - used > SPARSE_BYTES and hasattr(os, "SEEK_DATA")
            (_copy_around_holes if is_sparse else shutil.copyfile)(path, draft)
            shutil.copystat(path, draft)
            if not _link(draft, name) and not os.path.lexists(name):
                os.rename(draft, name)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def unshare(self, path: str, with_content: bool) -> None:
        """Put a new file at `path`, so that a write cannot reach the old one's other names."""
        facts, draft = os.stat(path), self.draft(path)
        if with_content:
            self.copy(path, draft)
        else:
            open(draft, "xb").close()
            os.chmod(draft, stat.S_IMODE(facts.st_mode))
            os.utime(draft, ns=(facts.st_atime_ns, facts.st_mtime_ns))  # until it is opened
        with contextlib.suppress(OSError, AttributeError):
            os.chown(draft, facts.st_uid, facts.st_gid)
        os.replace(draft, path)

    def _store_for(self, path: str) -> str:
        folder = os.path.dirname(path)
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        mount = _mount_of(folder)
        if mount == _mount_of(self._run_dir):
            return self.root
        # As high as we may write, so that no clearing out of old checkpoints reaches it.
        above = os.path.dirname(folder)
        while above != folder and _mount_of(above) == mount and _is_ours(above):
            folder, above = above, os.path.dirname(above)
        return os.path.join(folder, ELSEWHERE, self._key)


def files_under(top: str, folders_too: bool = False) -> Iterator[str]:
    """Links to folders count as files."""
    for parent, folders, names in os.walk(top):
        paths = (os.path.join(parent, name) for name in folders)
        yield from (path for path in paths if folders_too or os.path.islink(path))
        yield from (os.path.join(parent, name) for name in names)


def _copy_around_holes(path: str, copy: str) -> None:
    """An LMDB file is often a terabyte long and nearly empty."""
    with open(path, "rb", buffering=0) as source, open(copy, "wb") as out:
        out.truncate(os.path.getsize(path))
        while True:
            try:
                out.seek(source.seek(out.tell(), os.SEEK_DATA))
            except OSError as error:
                if error.errno != errno.ENXIO:  # which says that no data follows
                    raise
                return
            out.write(source.read(1 << 20))


def _mount_of(folder: str) -> tuple[int, str]:
    """Two bind mounts of one disk share a device number, yet no link can join them."""
    mount = ""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with open(f"/proc/self/fdinfo/{descriptor}") as facts:
                mount = next((line for line in facts if line.startswith("mnt_id")), "")
        finally:
            os.close(descriptor)
    return os.stat(folder).st_dev, mount


def _is_ours(folder: str) -> bool:
    owned = not hasattr(os, "getuid") or os.stat(folder).st_uid == os.getuid()
    return owned and os.access(folder, os.W_OK)


def _link(path: str, name: str) -> bool:
    """False on a file system that has no hard links."""
    try:
        os.link(path, name)
    except OSError as error:
        return isinstance(error, FileExistsError)  # another rank was quicker
    return True


def _move_leaving_blank(path: str, kept: str) -> bool:
    """The job's call still needs a file to act on."""
    # One rank at a time, or the second would move the blank over the original.
    lock, deadline = f"{kept}.claim", time.monotonic() + CLAIM_SECONDS
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(lock)
            break
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "another process did not finish keeping it")
        time.sleep(0.01)
    try:
        if not os.path.lexists(kept):
            os.rename(path, kept)
            open(path, "ab").close()
            os.chmod(path, stat.S_IMODE(os.stat(kept).st_mode))
    except OSError:  # a file that is mounted into a container cannot be moved either
        return False
    finally:
        os.rmdir(lock)
    return True
