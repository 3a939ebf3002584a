"""A server that has imported torch once, and forks a process for each call.

Importing torch takes seconds, and a fork takes milliseconds. For example,
`server(sys.executable).call(train, folder)` runs `train(folder)` in a new process that has torch
already, and gives its exit status. Each pytest worker starts its own server when it needs one.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import subprocess
import threading
import traceback
from pathlib import Path

import psutil

# An optimizer imports torch._dynamo, which takes as long as torch itself.
PRELOADED = ("torch", "torch._dynamo", "tests.preloaded")


class ForkServer:
    def __init__(self, python):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        atexit.register(self._process.communicate)

    def call(self, function, *arguments, timeout=300):
        """Run the function in a new process that has our environment, and give its exit status."""
        with self._lock:
            pickle.dump((function, arguments, dict(os.environ)), self._process.stdin)
            pid = int(self._process.stdout.readline())
            try:
                if not select.select([self._process.stdout], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired(function.__name__, timeout)
            except BaseException:
                kill_tree(pid)
                raise
            finally:
                status = int(self._process.stdout.readline())
            return status


@functools.cache
def server(python):
    """The server that runs in this Python, which needs torch and cudatriage's dependencies."""
    return ForkServer(python)


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for member in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                member.kill()


def replace_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def serve():
    """Answer each request with the process's id, and then with its status."""
    requests, replies = open(os.dup(0), "rb"), os.dup(1)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each fork's first collection would copy all of our memory
    gc.enable()
    while requests.peek():
        request = pickle.load(requests)
        if (pid := os.fork()) == 0:
            requests.close()
            os.close(replies)
            os._exit(status_of_call(*request))
        os.write(replies, b"%d\n" % pid)
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)  # torch takes half a second to unload


def status_of_call(function, arguments, variables):
    replace_environment(variables)
    try:
        return function(*arguments) or 0
    except BaseException:
        traceback.print_exc()
        return 1


if __name__ == "__main__":
    serve()
