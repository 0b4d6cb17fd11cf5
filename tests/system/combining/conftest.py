import pytest

from tests.everything import Everything


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """In FP8, since an integer method also rounds activations, and that noise would hide a sharded rank's faults."""
    return Everything(tmp_path_factory.mktemp("everything"), "fp8")
