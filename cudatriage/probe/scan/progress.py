"""A progress bar with a time estimate. Where no terminal shows it, it is a line now and then."""

from __future__ import annotations

import contextlib
import datetime
import os
import time

from ..protocol.identity import rank_and_world_size

WIDTH = 20
STANDARD_ERROR = 2


class ProgressBar:
    def __init__(self, name: str, total: int | None) -> None:
        self._name = "".join(c if c.isprintable() else "?" for c in name)[-30:]
        self._total, self._is_terminal = total, os.isatty(STANDARD_ERROR)
        self._began = self._shown_at = time.monotonic()

    def show(self, done: int, bad: int, is_last: bool = False) -> None:
        now = time.monotonic()
        is_due = is_last or now - self._shown_at > (0.2 if self._is_terminal else 15)
        if not is_due or rank_and_world_size()[0]:
            return
        self._shown_at, text = now, f"{done:,} checked, {bad:,} bad"
        if self._total and done and not is_last:
            share = min(1, done / self._total)
            left = datetime.timedelta(seconds=round((now - self._began) * (1 - share) / share))
            text = f"[{'#' * int(share * WIDTH):{WIDTH}}] {share:.0%}, {bad:,} bad, {left} left"
        line = f"cudatriage: {self._name}: {text}"
        if self._is_terminal:
            line = f"\r{line}\x1b[K"
        if is_last or not self._is_terminal:
            line += "\n"
        with contextlib.suppress(OSError):
            os.write(STANDARD_ERROR, line.encode(errors="replace"))
