"""Shows a trial the edited copies of some files, while the user's own stay as they are.

Each copy is read under the original's name, so `__file__`, imports, relative paths and tracebacks
are what they will be once the patch is applied.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import io
import os
import sys
import tokenize
from typing import Any

from ..replacing import Function, replace_function, replace_method


def install(copies: dict[str, str]) -> None:
    """`copies` has the path of each edited copy, by the real path of its original."""
    names = {os.path.basename(path) for path in copies}

    def copy_of(path: Any) -> str | None:
        if not isinstance(path, (str, os.PathLike)):
            return None
        is_candidate = os.path.basename(path) in names or os.path.islink(path)
        return copies.get(os.path.realpath(path)) if is_candidate else None

    def open_copy(original: Function, file: Any, *args: Any, **options: Any) -> Any:
        is_read = not set(args[0] if args else options.get("mode", "r")) & set("wax+")
        copy = copy_of(file) if is_read else None
        if copy is not None:  # with an opener, the file object keeps the original's name
            options["opener"] = lambda _, flags: os.open(copy, flags)
        return original(file, *args, **options)

    def compiled(path: str) -> Any:
        with builtins.open(path, "rb") as source:
            return compile(source.read(), path, "exec", dont_inherit=True)

    def get_code(original: Function, loader: Any, name: str) -> Any:
        """A module's cached bytecode is that of the user's file, so none is read or written."""
        return compiled(loader.path) if copy_of(loader.path) else original(loader, name)

    def run_script(event: str, arguments: tuple[Any, ...]) -> None:
        """Python reads its main script in native code, so that is run from here instead."""
        if event == "cpython.run_file" and copy_of(arguments[0]):
            main = vars(sys.modules["__main__"])
            main["__file__"] = arguments[0]
            exec(compiled(arguments[0]), main)
            raise SystemExit

    opening = replace_function(io, "open", open_copy)
    vars(builtins)["open"] = vars(tokenize)["_builtin_open"] = opening
    replace_function(io, "open_code", lambda original, path: original(copy_of(path) or path))
    replace_method(importlib.machinery.SourceFileLoader, "get_code", get_code)
    vars(run_script)["__cantrace__"] = True  # or no profiler or tracer would work in the job
    sys.addaudithook(run_script)
