"""Reads the loss, gradient norm, loss scale and learning rate, and how far the job got."""

import functools
import re
from collections.abc import Iterable, Iterator

from cudatriage.facts.log_facts import Progress, Reading, shorten
from cudatriage.logs.parse.job_setup import lists_settings
from cudatriage.logs.parse.lines import Line

MAX_SERIES = 8
_VALUE = r"[-+]?(?:nan|inf(?:inity)?|\d{1,60}(?:\.\d{1,30})?(?:e[-+]?\d{1,3})?)(?![\w/%]|\.\d)"
_METRIC = re.compile(
    r"(?<![\w/-])(loss scale|grad(?:ient)? norm|learning rate|[a-z][\w/-]{1,40}+)(?: \(\w+\))?"
    rf"['\"]?(?: ?[:=] *| +(?:to )?)['\"]?(?:tensor\()?({_VALUE})"
)
_NAME = re.compile(r"(?!.*weight|best|.*_best).*(?:loss|entropy|[a-z]l1).*|grad_norm|lr")
_HAS_METRIC = re.compile(r"loss|entropy|l1|norm|lr|learning")
_STEP = re.compile(
    r"(?<![a-z])(?<!max_)(?<!warm_)(?<!warmup_)(?<!save_)(?<!decay_)"
    r"(?:step|iter(?:ation)?|batch(?:_idx)?|updates)(?:\(train\))?['\"]?[ :=\[]{1,8}"
    r"(\d{1,12})(?![\d.k])(?:/ *(\d{1,12}))?"
)
_BAR = re.compile(r"(?:\||\]\s?\[) *(\d{1,12})/(\d{1,12}|\?)(?: \[|\])|(?<!\S)(\d{1,12})it \[")
_EPOCH = re.compile(r"epoch(?:\(train\))?['\"]?[ :=\[]{1,4}(\d{1,6})(?!\d)")
_NOT_TRAINING = re.compile(
    r"load|fetch|map\b|tokeniz|scanning|resolving|generating|captur|shard|=\d+,"
)
# YOLO prints a header once, then rows that start with epoch/epochs.
_TABLE_HEADER = re.compile(r"epoch(?: +[a-z][\w/]*){3,12}$")
_TABLE_ROW = re.compile(rf"(\d{{1,6}})/\d+((?: +(?:[\d.]+g|{_VALUE})){{3,12}})")
_ALIASES = {
    **dict.fromkeys(("train_loss", "train/loss", "total_loss", "lm_loss"), "loss"),
    **dict.fromkeys(("gradnorm", "gnorm", "gradient_norm"), "grad_norm"),
    "learning_rate": "lr",
}
_COLUMNS = {"box": "box_loss", "obj": "obj_loss", "cls": "cls_loss", "total": "loss"}
_ALWAYS_KEPT = ("loss", "grad_norm", "loss_scale", "lr")


class MetricReader:
    def __init__(self) -> None:
        self.series: dict[str, list[Reading]] = {}
        self._latest: Progress | None = None
        self._columns: list[str] = []
        self._epoch: int | None = None
        self._step: int | None = None

    @property
    def progress(self) -> Progress | None:
        return self._latest and self._latest._replace(text=_summary(self._latest.text))

    def read(self, lines: Iterable[Line]) -> None:
        self._epoch = self._step = None  # a passage does not follow on from the one before
        for line in lines:
            text = line.text[:2000].lower()
            if "ssertion" in text:
                text = text.partition(".cu:")[0]
            if _TABLE_HEADER.match(text):
                self._columns = text.split()[1:]
            row = _TABLE_ROW.match(text)
            values = list(self._values(text, row))
            if values and lists_settings(line.text):
                continue
            self._advance(line, text, row, bool(values))
            for name, value in values:
                if name in self.series or name in _ALWAYS_KEPT or len(self.series) < MAX_SERIES:
                    reading = Reading(line.position, self._step, value)
                    self.series.setdefault(name, []).append(reading)

    def _values(self, text: str, row: re.Match[str] | None) -> Iterator[tuple[str, float]]:
        if row:
            for column, cell in zip(self._columns, row[2].split(), strict=False):
                name = _metric_name(_COLUMNS.get(column, column))
                if name and not cell.endswith("g"):
                    yield name, float(cell)
        elif _HAS_METRIC.search(text):
            for name, value in _METRIC.findall(text):
                if known := _metric_name(name):
                    yield known, float(value)

    def _advance(self, line: Line, text: str, row: re.Match[str] | None, has_values: bool) -> None:
        counter = _STEP.search(text) or _BAR.search(text)
        epoch = row or _EPOCH.search(text)
        if not (counter or epoch) or (not has_values and _NOT_TRAINING.search(text)):
            return
        if not has_values and not row and ("=" in text or lists_settings(line.text)):
            return  # a setting, such as save_step=500
        if epoch:
            self._epoch = int(epoch[1])
        step = int(counter[1] or counter[3]) if counter else None
        self._step = step if counter else self._step
        if counter and epoch and (counter[2] or "").isdigit() and counter.re is _BAR:
            self._step = int(epoch[1]) * int(counter[2]) + (step or 0)
        self._latest = Progress(self._epoch, step, line.text)


@functools.lru_cache(maxsize=256)
def _metric_name(printed: str) -> str | None:
    name = printed.replace(" ", "_")
    name = _ALIASES.get(name, name)
    return name if _NAME.fullmatch(name) else None


def _summary(text: str) -> str:
    """The line without its bar, or an assertion that was printed onto its end."""
    text = re.split(r"(?<=[\]}])\S*\.cu:|Fatal Python", text[:600])[0]
    return shorten(" ".join(re.sub(r"\|[ #\d\u2580-\u259f]*\|", " ", text).split()), 160)
