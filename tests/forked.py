"""Runs the real command, and the torch job that it starts, in forks of the fork server.

For `cudatriage run -- python train.py`:

1. The server forks, and the fork calls the command's own `main`.
2. The command starts its job. Here `os.posix_spawn` is replaced, so it gets a second fork. That is
   its real child, with the pipes, the environment and the seccomp filter that a new Python gets.
3. The second fork does what Python does: it imports the `sitecustomize` on PYTHONPATH, which
   starts the probe, then runs the script and the exit handlers.

Any other job, such as a shell, torchrun or a script that works before it imports torch, is really
started. A forked job differs from a fresh one in that torch, `torch._dynamo` and NumPy are there
before the probe starts, and that all jobs share one hash seed. A forked command imports no
`sitecustomize`, and starts no process to clean up if it is killed. A test of such things passes
`fresh=True`, and CUDATRIAGE_FRESH_TESTS=1 does that for every test.
"""

import _thread
import ast
import atexit
import builtins
import contextlib
import gc
import importlib.util
import io
import itertools
import linecache
import operator
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import types
import weakref
from pathlib import Path

from tests.fork_server import replace_environment, server

MOST_INPUT = 16_000  # characters that surely fit in a pipe that nobody reads yet
_READ_AT_START = ("PYTHON", "TORCH", "OMP_", "LANG", "LC_")
_HANDLED = {"PYTHONPATH", "PYTHONUNBUFFERED", "TORCH_COMPILE_DISABLE"}
_real_spawn = os.posix_spawn
_inherited = []  # kept alive in a fork, where their finalizers would close its own descriptors


def can_honour(variables):
    """Whether a fork can act on these variables. Python and torch read some only as they start."""
    return not any(name.startswith(_READ_AT_START) for name in variables.keys() - _HANDLED)


def is_torch_job(command):
    """Whether it runs a script in our Python, with torch among the imports at the script's top."""
    program, script = Path(command[0]), Path(*command[1:2])
    is_ours = program.parent == Path(sys.executable).parent and program.name.startswith("python")
    if not is_ours or script.suffix != ".py":
        return False
    with contextlib.suppress(OSError, SyntaxError):
        for statement in ast.parse(script.read_bytes()).body:
            if isinstance(statement, ast.Import):
                modules = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                modules = [statement.module or ""]
            elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
                continue  # a docstring
            else:
                break
            if any(module.partition(".")[0] == "torch" for module in modules):
                return True
    return False


def run(main, command, cwd, stdin, env, timeout):
    """As `subprocess.run`, with `tool` or `python` as the `main` that stands for the program."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        arguments = (main, command, os.path.abspath(cwd or ""), stdin, env, outputs)
        status = server(sys.executable).call(_start, *arguments, timeout=timeout)
        texts = (path.read_text(encoding="utf-8", errors="replace") for path in outputs)
        return subprocess.CompletedProcess(command, status, *texts)


def _start(main, command, cwd, stdin, env, outputs):
    os.chdir(cwd)
    readable, writable = os.pipe()
    os.write(writable, stdin.encode())
    os.close(writable)
    files = [os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for path in outputs]
    for target, descriptor in enumerate([readable, *files]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    main(command, env)


def tool(command, env):
    """Be `python -m cudatriage ARGUMENTS`."""
    from cudatriage.cli import main
    from cudatriage.runner.cleanup import CleanupProcess

    CleanupProcess.__enter__ = lambda self: self
    _reset_process(env)
    os.posix_spawn = _spawn
    sys.orig_argv, sys.argv = command, command[2:]
    _run_to_exit(main)


def python(command, env):
    """Be `python SCRIPT`."""
    import torch

    _reset_process(env)
    sys.orig_argv, sys.argv = command, command[1:]
    sys.path[:1] = [os.path.abspath(p) for p in env.get("PYTHONPATH", "").split(os.pathsep) if p]
    for name in list(sys.modules):
        if name.partition(".")[0] in ("cudatriage", "sitecustomize", "__main__"):
            _inherited.append(sys.modules.pop(name))
    linecache.clearcache()  # of the command, which may have read the job's files
    script = sys.modules["__main__"] = types.ModuleType("__main__")

    # What importing torch would have taken from this environment.
    torch._dynamo.config.disable = env.get("TORCH_COMPILE_DISABLE") == "1"
    torch._import_device_backends()

    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    script.__file__, script.__builtins__ = os.path.abspath(command[1]), builtins
    sys.path.insert(0, os.path.dirname(script.__file__))
    code = compile(Path(script.__file__).read_bytes(), script.__file__, "exec")
    steps = [(sys.audit, "cpython.run_file", script.__file__), (exec, code, vars(script))]
    _run_to_exit(list, itertools.starmap(operator.call, steps))  # which adds no frame of ours


def _spawn(path, command, env, *, file_actions=(), **options):
    if not is_torch_job([os.fsdecode(word) for word in (path, *command[1:])]):
        return _real_spawn(path, command, env, file_actions=file_actions, **options)
    pids = queue.SimpleQueue()
    # On a bare thread, the job's stack holds none of the command's frames.
    _thread.start_new_thread(_fork_job, (list(command), dict(env), file_actions, pids))
    return pids.get()


def _fork_job(command, env, file_actions, pids):
    if pid := os.fork():
        return pids.put(pid)
    try:
        os.posix_spawn = _real_spawn
        for action, *descriptors in file_actions:
            {os.POSIX_SPAWN_CLOSE: os.close, os.POSIX_SPAWN_DUP2: os.dup2}[action](*descriptors)
        _drop_what_exec_drops()
        python(command, env)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _drop_what_exec_drops():
    """Let go of the command's finalizers, its signal handlers and the files that it keeps."""
    weakref.finalize._registry.clear()  # or our exit would remove its temporary folders
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if descriptor != null and not os.get_inheritable(descriptor):
                os.dup2(null, descriptor, inheritable=False)  # its old owner may still close it


def _reset_process(env):
    replace_environment(env)
    gc.freeze()
    tempfile.tempdir = None
    _inherited.extend([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = _unbuffered(1, "strict")
    sys.stderr = sys.__stderr__ = _unbuffered(2, "backslashreplace")


def _unbuffered(descriptor, errors):
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", errors, write_through=True)


def _run_to_exit(function, *arguments):
    """Call the function, then end the process as Python would, but for unloading its modules."""
    try:
        function(*arguments)
        status = 0
    except SystemExit as request:
        status = request.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        status = 1
        error.__traceback__ = error.__traceback__.tb_next
        details = type(error), error, error.__traceback__
        sys.last_type, sys.last_value, sys.last_traceback = details
        with contextlib.suppress(RuntimeError):  # by which an audit hook asks for silence
            sys.audit("sys.excepthook", sys.excepthook, *details)
            sys.excepthook(*details)
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()  # which flushes the files that a script has left open
    os._exit(status)
