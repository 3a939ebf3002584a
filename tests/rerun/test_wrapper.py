"""`run` as a wrapper: the job behaves as it would without us. These jobs need no torch."""

import json
import os
import select
import signal
import subprocess
import sys
import termios

import pytest

from cudatriage.runner import relay
from tests.rerun.jobs import is_gone, running, saved_report, started, wait_until
from tests.support import TOOL, cudatriage, run_script, write_script

pytestmark = pytest.mark.usefixtures("fresh_processes")

SAVES_ON_SIGNAL = """
import signal, sys, time
seen = []
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda number, _: seen.append(signal.Signals(number).name))
print("ready")
while not seen:
    time.sleep(0.01)
time.sleep(1)
print("saved after", *seen)
sys.exit(3)
"""


def test_streams_input_and_status_are_the_jobs(tmp_path):
    write_script(
        tmp_path,
        """
        import sys
        sys.stdout.buffer.write(sys.stdin.read().upper().encode())
        print(end="warning\\n", file=sys.stderr)  # one write, which the other stream cannot split
        sys.exit(7)
        """,
    )
    done = cudatriage("run", sys.executable, "train.py", "--seed", cwd=tmp_path, stdin="typed\n")
    assert (done.returncode, done.stdout) == (7, "TYPED\n")
    assert done.stderr.startswith("warning\n")
    (folder,) = (tmp_path / ".cudatriage").iterdir()
    assert (folder / ".gitignore").read_text() == "*\n"
    assert (folder / "report.html").exists()
    assert saved_report(folder)["command"] == [sys.executable, "train.py", "--seed"]
    assert sorted(next(folder.glob("job-output/*.log")).read_text().split()) == ["TYPED", "warning"]


def test_output_is_live_and_a_segfault_loses_none(tmp_path):
    source = "import ctypes\nprint('first')\ninput()\nprint('last')\nctypes.string_at(0)"
    with started(tmp_path, source) as run:
        assert run.stdout.readline() == "first\n"
        output, _ = run.communicate("\n")
    assert (run.returncode, output) == (139, "last\n")
    assert saved_report(tmp_path)["events"][0]["family"] == "segfault"


@pytest.mark.parametrize(
    ("name", "to_group"),
    [
        *((name, False) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")),
        ("SIGINT", True),
        ("SIGTERM", True),
    ],
)
def test_a_signal_reaches_the_job_once_with_time_to_save(tmp_path, name, to_group):
    with started(tmp_path, SAVES_ON_SIGNAL) as run:
        assert run.stdout.readline() == "ready\n"
        (os.killpg if to_group else os.kill)(run.pid, getattr(signal, name))
        output, _ = run.communicate()
    assert (run.returncode, output) == (3, f"saved after {name}\n")
    assert name in saved_report(tmp_path)["attempts"][0]["detail"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_job_saves_although_its_wrapper_dies_of_the_signal(tmp_path, send):
    wrapper = ("bash", "-c", "python train.py; echo next")
    with started(tmp_path, SAVES_ON_SIGNAL, command=wrapper) as run:
        assert run.stdout.readline() == "ready\n"
        send(run.pid, signal.SIGTERM)
        output, _ = run.communicate()
    assert (run.returncode, output) == (143, "saved after SIGTERM\n")


def test_timeout_ends_even_processes_that_resist(tmp_path):
    done, report = run_script(
        tmp_path,
        """
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        time.sleep(600)
        """,
        *("--timeout", "2", "--grace", "0.2"),
    )
    assert (done.returncode, report["attempts"][0]["outcome"]) == (124, "timeout")
    assert [is_gone(pid) for pid in done.stdout.split()] == [True, True]


def test_a_daemon_is_not_left_behind(tmp_path):
    script = "(setsid sleep 600 & echo $!)"
    done = cudatriage("run", "-o", "report.json", "bash", "-c", script, cwd=tmp_path)
    assert done.returncode == 0
    assert is_gone(done.stdout)
    assert any("ended: sleep" in text for text in saved_report(tmp_path)["warnings"])


def test_if_we_are_killed_the_job_ends_and_checkpoints_and_report_are_seen_to(tmp_path):
    (tmp_path / "model.pt").write_text("six hours")
    source = """
        import os, time
        os.setsid()
        open("model.pt", "w").write("junk")
        time.sleep(1.5)
        print(os.getpid())
        time.sleep(600)
        """
    with started(tmp_path, source, "--run-dir", "out") as run:
        job = run.stdout.readline()
        os.killpg(run.pid, signal.SIGKILL)
        wait_until((tmp_path / "out/report.html").exists)
    assert is_gone(job)
    assert (tmp_path / "model.pt").read_text() == "six hours"


def test_at_a_terminal_the_job_sees_one_and_pdb_and_ctrl_c_work(tmp_path):
    write_script(
        tmp_path,
        """
        import os, signal, time
        print("ttys", *map(os.isatty, range(3)), os.get_terminal_size().columns)
        answer = 6 * 7
        breakpoint()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print("sleeping")
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(1)
            print("interrupted once at", os.get_terminal_size().columns)
        """,
    )
    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (30, 111))
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    log_in = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    line = [sys.executable, "-c", log_in, *TOOL, "run", "--", sys.executable, "train.py"]
    with running(line, cwd=tmp_path, stdin=terminal) as run:
        wait_until(lambda: shows(b"(Pdb)"))
        termios.tcsetwinsize(keyboard, (30, 90))
        os.write(keyboard, b"p answer + 1\ncontinue\n")
        wait_until(lambda: shows(b"sleeping"))
        os.write(keyboard, b"\x03")
        assert run.wait(60) == 0
    assert shows(b"ttys True True True 111\r\n")
    assert shows(b"43\r\n")
    assert shows(b"interrupted once at 90")
    os.close(keyboard)
    os.close(terminal)


# Half a megabyte, which is more than any pipe holds.
CHATTY = "for n in range(1000): print('line' * 125, n)\nopen('done', 'w').close()"


def test_a_closed_pipe_does_not_stop_the_job(tmp_path):
    with started(tmp_path, CHATTY, stderr=subprocess.STDOUT) as run:
        run.stdout.readline()
        run.stdout.close()
        assert run.wait() == 0
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_nor_do_full_or_closed_streams(tmp_path, redirection):
    write_script(tmp_path, CHATTY)
    shell = ["bash", "-c", f'"$@" {redirection}', "-", *TOOL, "run", sys.executable, "train.py"]
    with running(shell, cwd=tmp_path) as run:
        assert run.wait() == 0
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize(
    ("kilobytes", "told"), [(100, "not all be saved"), (0, "without the probe")]
)
def test_nor_does_a_disk_that_takes_no_more(tmp_path, kilobytes, told):
    write_script(tmp_path, CHATTY)
    shell = ["bash", "-c", f'ulimit -f {kilobytes}; exec "$@"', "-", *TOOL, "run", "--format"]
    done = subprocess.run(
        [*shell, "json", sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("\n")) == (0, 1000)
    assert told in done.stderr


def test_a_folder_that_cannot_be_written_gives_way_to_a_temporary_one(tmp_path):
    (tmp_path / ".cudatriage").write_text("a file")
    (tmp_path / "tmp").mkdir()
    done, report = run_script(tmp_path, "print('ran')", env={"TMPDIR": str(tmp_path / "tmp")})
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert report["run_dir"].startswith(str(tmp_path / "tmp"))


def test_saved_output_keeps_the_start_and_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "HEAD_BYTES", 100)
    monkeypatch.setattr(relay, "TAIL_BYTES", 200_000)
    saved = relay.SavedOutput(tmp_path / "out.log")
    lines = [b"%d\n" % number for number in range(200_000)]
    for line in lines:
        saved.add(line)
    saved.close()
    assert saved.unsaved == b""
    head, gap, tail = saved.path.read_bytes().partition(
        b"\n[cudatriage left out %d bytes here]\n" % saved.dropped
    )
    whole = b"".join(lines)
    assert gap and whole.startswith(head) and whole.endswith(tail)
    assert len(head) + saved.dropped + len(tail) == len(whole)
    assert 100_000 < len(tail) <= 200_000


def test_a_run_inside_a_run_joins_it(tmp_path):
    inner = [*TOOL, "run", "-o", "inner.json", "bash", "-c", "echo $CUDATRIAGE_PROBE; exit 4"]
    done = cudatriage("run", "--seed", "5", *inner, cwd=tmp_path)
    (folder,) = (tmp_path / ".cudatriage").iterdir()
    assert (done.returncode, json.loads(done.stdout)["run_dir"]) == (4, str(folder))
    assert json.loads((tmp_path / "inner.json").read_text())["attempts"][0]["seed"] == 5


def test_pipes_with_no_inode_as_on_windows_are_not_taken_for_one(tmp_path):
    tool = (
        "import os, cudatriage.cli; fstat = os.fstat; "
        "os.fstat = lambda fd: os.stat_result((fstat(fd)[0], 0, 0, *fstat(fd)[3:])); "
        "cudatriage.cli.main()"
    )
    command = [sys.executable, "-c", tool, "run", "--", "sh", "-c", "echo out; echo err >&2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "out\n" and "err" in done.stderr.splitlines()
