import os
import sys

import pytest

# Triton reads this as it is imported, which the next conftest may do, before any hook has run.
os.environ["TRITON_INTERPRET"] = "0" if "--gpu" in sys.argv else "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests that need a GPU, and fail if there is none.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and runs only with --gpu")
    config.addinivalue_line("markers", "interpreted: needs Triton's interpreter, and runs only without --gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU: run make gpu-check")
    if item.get_closest_marker("interpreted") and item.config.getoption("--gpu"):
        pytest.skip("needs Triton's interpreter: run without --gpu")
