import pytest

from tests.gpu.devices import gpu_count


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_processes_on_a_gpu(request):
    """How a process finds and starts its GPU is part of what these tests check."""
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("fresh_processes")
