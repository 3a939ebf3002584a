"""Writes each kind of change. A writer raises CannotEdit rather than guess at the place."""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cudatriage.patches.edited_job import (
    CannotEdit,
    Cursor,
    EditedJob,
    PythonSource,
    keyword,
    name_of,
    the_one,
)
from cudatriage.probe.protocol.pinpoint import Frame, LimitSetting, Pinpoint
from cudatriage.report import ProposedChange, Report

_LOSS_FUNCTIONS, _LOSS_CLASSES = ("cross_entropy", "nll_loss"), ("CrossEntropyLoss", "NLLLoss")
_MOVING_CALLS = ("to", "cuda", "cpu", "half", "float", "train", "eval")
_JOINS_TEXTS = re.compile(r"\.(?:join|read|read_text)\(")
_GIVES_PROBABILITIES = re.compile(r"Sigmoid\(|(?:return|=)(?!.*[<>]).*\bsigmoid\(")


@dataclass(frozen=True)
class Edit:
    """One change, with all that tells where to make it."""

    job: EditedJob
    change: ProposedChange
    pin: Pinpoint
    frames: tuple[Frame, ...]  # of the failing call
    prefers_files: bool  # edit an option's default, rather than pass the option

    @property
    def setting(self) -> LimitSetting:
        if self.pin.limit_setting is None:
            raise CannotEdit("The setting that decides the limit was not found.")
        return self.pin.limit_setting

    def source_at(self, site: Frame | None) -> tuple[PythonSource, int]:
        if site is None:
            raise CannotEdit("The line to change is not known.")
        return PythonSource(self.job, site.file), site.line

    def users_sources(self) -> Iterator[PythonSource]:
        frames = (*self.frames, *self.pin.limit_origin)
        files = (each.file for each in frames if each.user and each.file.endswith(".py"))
        return (PythonSource(self.job, file) for file in dict.fromkeys(files))


def written(edit: Edit) -> EditedJob:
    """The job with the change made. Raises CannotEdit, with the reason, where it cannot be."""
    if edit.change.kind not in _WRITERS:
        raise CannotEdit("It touches every use of the values, so it is left to you.")
    return _WRITERS[edit.change.kind](edit)


def can_be_written(change: ProposedChange, report: Report) -> bool:
    """Whether the change is sound, and this machine has the files to make it in."""
    if change.objections or report.pinpoint is None:
        return False
    try:
        written(Edit(EditedJob.of(report), change, report.pinpoint, report.traceback.frames, False))
    except CannotEdit:
        return False
    return True


def _set_limit(edit: Edit) -> EditedJob:
    new, job = str(edit.change.value), edit.job
    if edit.pin.limit_setting is None and edit.change.target:
        return _pass_argument(edit, edit.change.target)
    setting = edit.setting
    if setting.typed:
        return _with_option(job, setting.name or "", new, old=str(setting.value))
    if setting.kind == "default" and setting.name:
        return _pass_argument(edit, setting.name)
    # A wrapper script need not hand its arguments on.
    is_direct = any(word.endswith(".py") or word == "-m" for word in job.command)
    if setting.kind == "option" and is_direct and not edit.prefers_files:
        return dataclasses.replace(job, command=(*job.command, setting.name or "", new))
    if (
        setting.kind == "count"
        or setting.is_list
        or not (setting.file and setting.line and setting.span)
    ):
        raise CannotEdit("The limit is a count, or the length of a list, and not a number to edit.")
    start, end = (Cursor(setting.line, column) for column in setting.span)
    stands = job.lines(setting.file)[setting.line - 1][start.column : end.column]
    if stands.replace("_", "") != str(setting.value):
        raise CannotEdit(f"Line {setting.line} of {setting.file} no longer holds {setting.value}.")
    return job.replacing(setting.file, start, end, new)


def _with_option(job: EditedJob, option: str, new: str, old: str | None = None) -> EditedJob:
    words = list(job.command)
    for at in reversed(range(len(words))):
        name, equals, given = words[at].partition("=")
        given = given if equals else "".join(words[at + 1 : at + 2])
        if name == option and given.isdecimal() and old in (None, given):
            words[at if equals else at + 1] = f"{name}={new}" if equals else new
            return dataclasses.replace(job, command=tuple(words))
    raise CannotEdit(f"{option} is given inside a script, and not in this command.")


def _pass_argument(edit: Edit, name: str) -> EditedJob:
    """Pass what the job leaves at a library's default, in the call that builds the model."""
    source, line = edit.source_at(next(reversed(edit.pin.limit_origin), None))
    calls = [call for call in source.on_line(line, ast.Call) if name_of(call) not in _MOVING_CALLS]
    call = the_one(calls[:1], "the call that builds the model")
    return source.with_keywords(call, **{name: str(edit.change.value)})


def _size_by_largest(edit: Edit) -> EditedJob:
    setting = edit.setting
    source, line = edit.source_at(Frame(setting.file or "", setting.line or 0))
    counts = (
        node
        for node in source.on_line(line, ast.expr)
        if (source.start(node).column, source.end(node).column) == setting.span
    )
    count = the_one(counts, "the count")
    text, data = source.text(count), setting.counted
    if setting.counts == "largest":
        new = f"{text} + 1"
    elif text.startswith("len(") or text.endswith((".nunique()", ".shape[0]")):
        new = f"int({data}.max()) + 1" if "unique" in text else f"int(max({data})) + 1"
    else:
        raise CannotEdit("The distinct values are listed in one place and counted in another.")
    return _with_sum(source, count, new)


def _recount(edit: Edit) -> EditedJob:
    """Count a tokenizer's added tokens too, or add to the size as near to the layer as can be."""
    setting, more = edit.setting, (edit.change.value or 0) - (edit.pin.limit or 0)
    own = setting.counted or setting.name or ""
    for link in (each for each in edit.pin.limit_origin if each.file.endswith(".py")):
        source, line = edit.source_at(link)
        if own.endswith(".vocab_size") and setting.kind == "count":
            for node in (n for n in source.on_line(line, ast.Attribute) if ast.unparse(n) == own):
                return source.replacing(node, f"len({source.text(node.value)})")
            continue
        tables = (call.args[0] for call in source.calls("Embedding", line=line) if call.args)
        if sizes := list(tables) or list[ast.expr](source.calls("len", "nunique", line=line)):
            size = the_one([n for n in sizes if own in ast.unparse(n)] or sizes, "the size")
            return _with_sum(source, size, f"{source.text(size)} + {more}")
    raise CannotEdit("The size that decides the limit was not found.")


def _with_sum(source: PythonSource, node: ast.expr, new: str) -> EditedJob:
    binds_tighter = isinstance(source.parents[node], ast.BinOp | ast.Attribute)
    return source.replacing(node, f"({new})" if binds_tighter else new)


def _add_shift(edit: Edit) -> EditedJob:
    """Shift the label where the user's dataset returns it, so that every use of it agrees."""
    dataset, key, amount = edit.pin.dataset, edit.change.target, edit.change.value or 0
    if dataset is None or not dataset.is_users or key is None or not edit.pin.arrived_bad:
        raise CannotEdit("The labels do not come from a `__getitem__` of yours.")
    source, line = edit.source_at(Frame(dataset.file or "", dataset.line or 0))
    method = the_one(source.on_line(line, ast.FunctionDef)[-1:], "the dataset's `__getitem__`")
    returned = the_one(
        (n.value for n in ast.walk(method) if isinstance(n, ast.Return)), "its return"
    )
    parts = {str(at): part for at, part in enumerate(getattr(returned, "elts", ()))}
    if isinstance(returned, ast.Dict):
        keys = (str(getattr(each, "value", None)) for each in returned.keys)
        parts = dict(zip(keys, returned.values, strict=True))
    label = the_one([parts[key]] if key in parts else [], "the label in what the dataset returns")
    is_simple = isinstance(label, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    text = source.text(label) if is_simple else f"({source.text(label)})"
    return source.replacing(label, f"{text} {'-' if amount < 0 else '+'} {abs(amount)}")


def _drop_shift(edit: Edit) -> EditedJob:
    """Remove the shift, and each that reads the same, as a validation loop's would."""
    source, line = edit.source_at(edit.change.site)
    amount = edit.change.value or 0
    first = the_one((n for n in _shifts(source, amount) if n.lineno == line), "the shift")
    text = source.text(first)
    for inverse in _shifts(source, -amount):
        if re.search(r"argmax|pred|\.max\(", source.text(inverse)):
            raise CannotEdit(f"Line {inverse.lineno} seems to undo the shift, and must change too.")
    while alike := [node for node in _shifts(source, amount) if source.text(node) == text]:
        source = PythonSource(_without_shift(source, alike[0]), source.file)
    return source.job


def _shifts(source: PythonSource, amount: int) -> list[ast.BinOp | ast.AugAssign]:
    return [
        node
        for node in source.nodes
        if isinstance(node, ast.BinOp | ast.AugAssign)
        and isinstance(node.op, ast.Sub if amount < 0 else ast.Add)
        and ast.unparse(node.right if isinstance(node, ast.BinOp) else node.value)
        == str(abs(amount))
    ]


def _without_shift(source: PythonSource, shift: ast.BinOp | ast.AugAssign) -> EditedJob:
    statement = source.statement_of(shift)
    if isinstance(shift, ast.BinOp):
        targets = [source.text(each) for each in getattr(statement, "targets", ())]
        if statement is not source.parents[shift] or targets != [source.text(shift.left)]:
            return source.replacing(shift, source.text(shift.left))
    return source.without(statement)


def _loss_call(
    edit: Edit, functions: tuple[str, ...], classes: tuple[str, ...]
) -> tuple[PythonSource, ast.Call]:
    """The call of the loss function on the failing line, or else the one that builds the loss."""
    source, line = edit.source_at(edit.pin.site)
    if direct := source.calls(*functions, *classes, line=line):
        return source, the_one(direct, "the loss")
    built = [(each, call) for each in edit.users_sources() for call in each.calls(*classes)]
    called = {name_of(call) for call in source.on_line(line, ast.Call)}

    def is_called(pair: tuple[PythonSource, ast.Call]) -> bool:
        targets = getattr(pair[0].statement_of(pair[1]), "targets", ())
        return any(ast.unparse(each).rpartition(".")[2] in called for each in targets)

    return the_one(list(filter(is_called, built)) or built, "where the loss is built")


def _ignore_value(edit: Edit) -> EditedJob:
    if edit.pin.library_site is not None or edit.pin.op not in _LOSS_FUNCTIONS:
        raise CannotEdit("This loss is not a cross_entropy or an nll_loss that your code sets up.")
    source, call = _loss_call(edit, _LOSS_FUNCTIONS, _LOSS_CLASSES)
    return source.with_keywords(call, ignore_index=str(edit.change.value))


def _use_logits(edit: Edit) -> EditedJob:
    source, call = _loss_call(edit, ("binary_cross_entropy",), ("BCELoss",))
    if isinstance(call.func, ast.Name):
        raise CannotEdit("The loss is imported by name, so its import would have to change too.")
    if name_of(call) == "binary_cross_entropy":
        return source.replacing(call.func, f"{source.text(call.func)}_with_logits")
    code = ("".join(each.job.lines(each.file)) for each in edit.users_sources())
    if any(map(_GIVES_PROBABILITIES.search, code)):
        raise CannotEdit(
            "The job has a sigmoid, so this loss may be given probabilities elsewhere."
        )
    return source.replacing(call.func, source.text(call.func).replace("BCE", "BCEWithLogits"))


def _nearest(edit: Edit) -> EditedJob:
    source, line = edit.source_at(edit.change.site)
    call = the_one(source.calls("interpolate", "resize", "zoom", line=line), "the resizing")
    owner = source.text(call.func).rpartition(".")[0]
    if name_of(call) == "interpolate":
        corners = {"align_corners": "None"} if keyword(call, "align_corners") else {}
        return source.with_keywords(call, mode='"nearest"', **corners)
    if name_of(call) == "zoom":
        return source.with_keywords(call, order="0")
    if owner == "cv2":
        return source.with_keywords(call, interpolation="cv2.INTER_NEAREST")
    given = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "resample")]
    mode = re.fullmatch(r"(.*\.)[A-Z]+", source.text(given[0])) if given else None
    if mode is not None:
        return source.replacing(given[0], f"{mode[1]}NEAREST")
    return source.with_keywords(call, resample="0")  # Pillow's number for the nearest neighbour


def _truncate(edit: Edit) -> EditedJob:
    length, option = str(edit.change.value), edit.change.target or ""
    if option.startswith("--"):
        return _with_option(edit.job, option, length)
    calls = (
        (source, call)
        for source in edit.users_sources()
        for call in source.nodes
        if isinstance(call, ast.Call) and re.fullmatch(r"tok|\w*tokeni[sz]er", name_of(call))
    )
    source, call = the_one(calls, "the call of the tokenizer")
    is_one_text = option == "max_length" or _JOINS_TEXTS.search(source.text(call))
    if is_one_text and keyword(call, "max_length") is None:
        raise CannotEdit("The samples may be blocks of one text, most of which a cut would lose.")
    return source.with_keywords(call, truncation="True", max_length=length)


def _resize_embeddings(edit: Edit) -> EditedJob:
    """Resize the model once it is built and the tokens have been added."""
    if edit.change.target is None:
        raise CannotEdit("The model is wrapped, so the call alone would not train the new rows.")
    links = (link for link in edit.pin.limit_origin if link.file.endswith(".py"))
    source, line = edit.source_at(next(links, None))
    built = the_one(source.on_line(line, ast.Assign), "where the model is built")
    adding = source.calls("add_tokens", "add_special_tokens")
    beside = [call for call in adding if source.statement_of(call) in source.block_of(built)]
    last, rows = built, str(edit.change.value)
    if adding and beside == adding:
        last = max([built, *map(source.statement_of, adding)], key=lambda each: each.lineno)
        rows = f"len({source.text(adding[0].func).rpartition('.')[0]})"
    resizing = [call for call in source.calls("resize_token_embeddings") if call.args]
    if len(resizing) == 1 and resizing[0].lineno > last.lineno:  # it would undo a new call
        return source.replacing(resizing[0].args[0], rows)
    model = source.text(built.targets[0])
    return source.with_line_after(last, f"{model}.resize_token_embeddings({rows})")


_WRITERS: dict[str, Callable[[Edit], EditedJob]] = {
    "set-limit": _set_limit,
    "size-by-largest": _size_by_largest,
    "recount": _recount,
    "add-shift": _add_shift,
    "drop-shift": _drop_shift,
    "ignore-value": _ignore_value,
    "truncate": _truncate,
    "nearest": _nearest,
    "resize-embeddings": _resize_embeddings,
    "use-logits": _use_logits,
}
