"""The probe gets into the job's Python, however it is started, and disturbs nothing there."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.rerun.jobs import SHIFTED_LABEL, running, saved_report
from tests.support import ROOT, cudatriage, environment, run_script, write_script

pytestmark = pytest.mark.usefixtures("fresh_processes")

OLD_PYTHON = os.environ.get("CUDATRIAGE_OLD_PYTHON")
PROBED = "import sys; print('_cudatriage_probe' in sys.modules)"
WRAPPER = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", os.environ["PROBED"]], env={**os.environ, "PYTHONPATH": "."})
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment with none of our packages."""
    home = tmp_path_factory.mktemp("bare")
    venv.create(home, symlinks=True)
    return home


@pytest.fixture(scope="module")
def probing(tmp_path_factory, bare):
    """The variables of `env`, in a folder with an awkward name, for the bare Python."""
    folder = tmp_path_factory.mktemp("runs") / "it's a $HOME `x`"
    done = cudatriage("env", "--run-dir", folder, "--format", "json")
    return environment(
        **json.loads(done.stdout), PATH=f"{bare}/bin:{os.defpath}", PROBED=PROBED, WRAPPER=WRAPPER
    )


def bash(script, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running(["bash", "-c", script], env=env, **pipes) as shell:
        output, errors = shell.communicate(timeout=20)
    return shell.returncode, output, errors


@pytest.mark.parametrize(
    "script",
    [
        'export PYTHONPATH=/src; python -c "$PROBED"',
        'unset PYTHONPATH; exec python -c "$PROBED"',
        'set -euo pipefail; main() { PYTHONPATH=/src; (python -c "$PROBED"); }; main',
        'PYTHONPATH=/src python -c "$PROBED"',
        'set -eu; X=1 PYTHONPATH=/src python3 -c "$PROBED" | cat',
        'PYTHONPATH=/src python -c "$PROBED" & wait $!',
        'python -c "$WRAPPER"',
        "PYTHONPATH=/src bash -c 'python -c \"$PROBED\"'",
    ],
)
def test_wrappers_that_overwrite_pythonpath(probing, script):
    assert bash(script, probing) == (0, "True\n", "")


@pytest.mark.parametrize(
    "script",
    [
        'false; echo $?; echo a b; echo $_; false | true; echo "${PIPESTATUS[@]}"',
        "set -e; readonly PYTHONPATH=/src; echo on",
        "set -x; a=1; f() { echo $a; }; f",
        "set -e; trap 'echo bye' EXIT; PYTHONPATH=/src python -c 'exit(3)'; echo unreachable",
        "inner() { :; }; f() { trap 'echo cleaned' RETURN; inner; echo working; }; f",
        "PYTHONPATH=/src python -c pass; command -v python",
        "PYTHONPATH=/src python -c 'import sys; print(sys.path[1:])'",
        '{ PYTHONPATH=. python -c "import os; print(os.getpid())" & wait; echo $!; }|uniq|wc -l',
        '[[ ab =~ a(b) ]]; echo "${BASH_REMATCH[1]} $LINENO"',
    ],
)
def test_a_shell_script_behaves_as_without_us(probing, script):
    plain = environment(PATH=probing["PATH"])
    assert bash(script, probing) == bash(script, plain)


def test_the_pth_file_reaches_what_pythonpath_cannot_and_is_otherwise_inert(tmp_path, probing):
    venv.create(tmp_path, symlinks=True)
    shutil.copy(ROOT / "cudatriage.pth", next(tmp_path.glob("lib/*/site-packages")))
    script = f'env PYTHONPATH=/src {tmp_path}/bin/python -I -c "$PROBED"'
    assert bash(script, probing) == (0, "True\n", "")
    assert bash(script, environment(PROBED=PROBED)) == (0, "False\n", "")


def test_the_users_hooks_still_run_and_their_environment_is_untouched(tmp_path, bare):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("print('their sitecustomize')\nMARK = 1")
    (tmp_path / "their_env.sh").write_text("echo their BASH_ENV")
    source = """
        import importlib.util, sitecustomize, sys
        probed = "_cudatriage_probe" in sys.modules
        print(sitecustomize.MARK, importlib.util.find_spec("click"), probed)
        """
    write_script(tmp_path, source)
    before = sorted(bare.rglob("*"))
    theirs = {"PYTHONPATH": str(tmp_path / "lib"), "BASH_ENV": "$PWD/their_env.sh"}
    done = cudatriage("run", "bash", "-c", f"{bare}/bin/python train.py", cwd=tmp_path, env=theirs)
    assert done.stdout.splitlines()[-3:] == ["their BASH_ENV", "their sitecustomize", "1 None True"]
    assert sorted(bare.rglob("*")) == before


def test_an_unprobed_job_never_reads_as_healthy(tmp_path):
    command = ["env", "-i", sys.executable, "-c", "pass"]
    done = cudatriage("run", "-o", "report.json", *command, cwd=tmp_path)
    report = saved_report(tmp_path)
    assert (done.returncode, report["attempts"][0]["processes_probed"]) == (0, 0)
    assert report["verdict"].startswith("No process was probed")
    assert "No process was probed" in done.stderr
    assert "cudatriage env" in report["next_step"]["text"]


def test_a_broken_part_of_the_probe_does_not_stop_the_job(tmp_path):
    done, report = run_script(
        tmp_path,
        """
        import sys
        sys.modules["_cudatriage_probe.sessions.run_session"] = None
        import torch
        print(torch.ones(2).cuda().sum().item())
        """,
    )
    assert (done.returncode, done.stdout) == (0, "2.0\n")
    assert report["verdict"].startswith("The job ran without checks")
    assert any("ran without its checks" in text for text in report["warnings"])


@pytest.mark.skipif(not OLD_PYTHON, reason="set CUDATRIAGE_OLD_PYTHON to Python 3.9 with torch 2.1")
def test_python_3_9_with_torch_2_1(tmp_path):
    (tmp_path / "model.pt").write_text("six hours")
    saving = SHIFTED_LABEL + "    torch.save(model.state_dict(), 'model.pt')\n"
    done, report = run_script(tmp_path, saving, python=OLD_PYTHON)
    found = report["pinpoint"]
    assert (done.returncode, report["warnings"]) == (1, [])
    assert report["environment"]["torch"].startswith("2.1")
    assert (found["index"], found["value"], found["step"], found["sample"]) == ([1], -1, 3, 13)
    assert found["origin"]["line"] == 12
    assert (tmp_path / "model.pt").read_text() == "six hours"


def test_a_second_env_replaces_the_first(tmp_path):
    env = f"{sys.executable} -m cudatriage env --run-dir {tmp_path}"
    show = (
        'echo "$CUDA_LAUNCH_BLOCKING,$TORCH_COMPILE_DISABLE,$CUDATRIAGE_BASH_ENV,${PYTHONPATH#*:}"'
    )
    second = f"{env}/b --no-blocking --keep-compile"
    script = f'eval "$({env}/a)"; {show}; eval "$({second})"; {show}'
    assert bash(script, environment(PYTHONPATH="/src")) == (0, "1,1,,/src\n,,,/src\n", "")
