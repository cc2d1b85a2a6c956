"""The GPU suite. It runs on the real device, or with `--simulated` on that of `simulated_cuda`."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import simulated_cuda
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the kits that the notebooks use too
os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers may download CUDA kernels


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="simulate a CUDA device on the CPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs what the simulated device lacks")
    config.addinivalue_line("markers", "alone: fills or measures the device's memory")
    if config.getoption("--simulated"):
        simulated_cuda.install()
    elif not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no CUDA device. --simulated runs without one.")


def pytest_report_header():
    return f"device: {torch.cuda.get_device_name()}, torch {torch.__version__}"


@pytest.fixture(autouse=True)
def without_picture_files(request):
    "Drawing a run's files takes longer than these runs do, and has nothing to do with the device."
    from kit import no_picture_files

    with nullcontext() if request.module.__name__ == "test_examples" else no_picture_files():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and item.config.getoption("--simulated"):
        pytest.skip("needs a real GPU")
