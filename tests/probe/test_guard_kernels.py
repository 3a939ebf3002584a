"""When a closing guard takes its kernels out of the dispatcher. Each case needs its own process."""

import textwrap

from tests.support import run_alone, write_script

PRELUDE = """
import threading, torch, cudatriage
table = torch.zeros(4)

def has_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::index.Tensor", "BackendSelect")

def error():
    try:
        table[torch.tensor([4])]
    except cudatriage.DeviceAssertError:
        return "DeviceAssertError"
    except IndexError:
        return "IndexError"
"""


def printed(folder, source):
    done = run_alone(write_script(folder, PRELUDE + textwrap.dedent(source)))
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_kernels_go_after_one_guard_and_stay_for_one_that_returns(tmp_path):
    source = """
        for _ in range(2):
            with cudatriage.guard():
                print(has_kernel(), error())
            print(has_kernel(), error())
    """
    assert printed(tmp_path, source) == [
        "True DeviceAssertError",
        "False IndexError",
        "True DeviceAssertError",
        "True IndexError",
    ]


def test_the_kernels_stay_while_another_thread_may_be_inside_one(tmp_path):
    source = """
        done = threading.Event()
        threading.Thread(target=done.wait).start()
        with cudatriage.guard():
            pass
        print(has_kernel(), error())
        done.set()
    """
    assert printed(tmp_path, source) == ["True IndexError"]
