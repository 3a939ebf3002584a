"""`pytest --cudatriage` on a suite of its own, on the simulated accelerator."""

import re

from tests.simulator import SIMULATOR
from tests.support import run_alone, write_script

SUITE = """
    import pytest
    import torch
    import torch.nn.functional as F

    def loss(label):
        labels = torch.tensor([0, label], device="sim")
        return F.cross_entropy(torch.zeros(2, 4, device="sim"), labels).item()

    @pytest.fixture
    def bad_fixture():
        return loss(-7)

    def test_before():
        assert loss(3) > 0

    def test_guilty():
        loss(41)

    def test_guilty_fixture(bad_fixture):
        pass

    def test_after():
        assert loss(1) > 0
"""


def run_pytest(folder, source, *options, fresh=False):
    """Unless it is `fresh`, pytest starts in a forked process that has torch already."""
    write_script(folder, source, "test_model.py")
    imports = "import pytest" if fresh else "import pytest, torch"
    main = write_script(folder, f"{imports}\nraise SystemExit(pytest.console_main())", "main.py")
    done = run_alone(main, "-rA", *options, env={**SIMULATOR, "COLUMNS": "300"}, fresh=fresh)
    summary = re.findall(r"^([A-Z]+) test_model.py::(\w+)(.*)", done.stdout, re.MULTILINE)
    return done, {name: (outcome, message) for outcome, name, message in summary}


def test_without_the_flag_one_assert_fails_every_later_test(tmp_path):
    _, results = run_pytest(tmp_path, SUITE)
    assert results["test_before"][0] == "PASSED"
    assert results["test_after"][0] == "FAILED"


def test_only_the_guilty_tests_fail_with_value_and_bound(tmp_path):
    done, results = run_pytest(tmp_path, SUITE, "--cudatriage", fresh=True)
    assert {name: outcome for name, (outcome, _) in results.items()} == {
        "test_before": "PASSED",
        "test_guilty": "FAILED",
        "test_guilty_fixture": "ERROR",
        "test_after": "PASSED",
    }
    assert "41" in results["test_guilty"][1] and "0 to 3" in results["test_guilty"][1]
    assert "-7" in results["test_guilty_fixture"][1]
    assert "labels[1] = 41" in done.stdout
    assert "installation.py" not in done.stdout


def test_a_kernel_with_no_check_names_its_test_and_ends_the_session(tmp_path):
    suite = """
        import torch

        def test_launches_and_never_waits():
            torch.sim.fail("a custom kernel")

        def test_innocent():
            torch.ones(1, device="sim").item()
    """
    done, results = run_pytest(tmp_path, suite, "--cudatriage")
    assert done.returncode == 1
    assert "died during test_model.py::test_launches_and_never_waits" in done.stdout
    assert "test_innocent" not in results


def test_with_the_flag_off_next_to_nothing_is_imported(tmp_path):
    suite = """
        import sys

        def test_modules():
            assert "torch" not in sys.modules
            assert {name for name in sys.modules if name.startswith("cudatriage.")} == {
                "cudatriage.errors",
                "cudatriage.version",
                "cudatriage.integrations",
                "cudatriage.integrations.pytest_plugin",
            }
    """
    done, results = run_pytest(tmp_path, suite, fresh=True)
    assert results["test_modules"][0] == "PASSED", done.stdout
