import gc
import logging
import os
import sys
import tempfile

import pytest

# Triton reads this as it is imported, which the next conftest may do, before any hook has run.
if "PYTEST_XDIST_WORKER" not in os.environ:  # a worker has no command line, and inherits the setting
    os.environ["TRITON_INTERPRET"] = "0" if "--gpu" in sys.argv else "1"
else:  # torch's idle threads would spin on the cores of the other workers
    os.environ.setdefault("OMP_NUM_THREADS", "1")

_DATA = tempfile.TemporaryDirectory()  # keeps the routers that tests start out of the user's own store
os.environ["XDG_DATA_HOME"] = _DATA.name

SHARE_A_CLUSTER = ("tests/adapter", "tests/helm")  # folders whose files share servers that are slow to start
SLOW = (  # first, so that the workers end together
    *("tests/benchmarks", "tests/census", "tests/helm", "tests/system"),
    *("tests/router/observe/test_page.py", "tests/scripted/test_schedules.py"),
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests that need a GPU, and fail if there is none.")
    parser.addoption("--sweep", action="store_true", help="Also run the further cases that take too long for CI.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and runs only with --gpu")
    config.addinivalue_line("markers", "interpreted: needs Triton's interpreter, and runs only without --gpu")
    config.addinivalue_line("markers", "sweep: one more case of what other tests cover, which runs only with --sweep")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, a file's tests stay in order on one worker, since they share fixtures."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: not item.nodeid.startswith(SLOW))
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            file = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(next(filter(file.startswith, SHARE_A_CLUSTER), file)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects, which every full garbage collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_runtest_setup(item):
    logging.getLogger("baton").setLevel(logging.NOTSET)  # an earlier test may have run a command that raised it
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU: run make gpu-check")
    if item.get_closest_marker("sweep") and not item.config.getoption("--sweep"):
        pytest.skip("takes too long for CI: run with --sweep")
    if item.get_closest_marker("interpreted") and item.config.getoption("--gpu"):
        pytest.skip("needs Triton's interpreter: run without --gpu")
