import pytest

from tests.helm.chart import NAMESPACE
from tests.helm.control_plane import control_plane
from tests.helm.kubelet import kubelet
from tests.helm.release import NODES, Release, values
from tests.namespaces import hosts


@pytest.fixture(scope="package")
def network():
    with hosts(16) as made:
        yield made


@pytest.fixture(scope="package")
def plane(network, tmp_path_factory):
    with control_plane(network[0], tmp_path_factory.mktemp("kubernetes")) as made:
        yield made


@pytest.fixture(scope="package")
def release(plane, network, tmp_path_factory):
    from tests.node.image.pipelines import save_stable_diffusion
    from tests.node.text.checkpoints import make_checkpoint

    weights = tmp_path_factory.mktemp("weights")
    make_checkpoint(weights / "old", "llama3", seed=1)
    make_checkpoint(weights / "new", "llama3", seed=2)
    save_stable_diffusion(weights / "pipeline")
    plane.add_namespace(NAMESPACE)
    with kubelet(plane, network[1:], {"weights": weights}) as stand_in:
        stand_in.room = NODES
        plane.install(values("old"))
        made = Release(plane, stand_in)
        made.until_whole()
        yield made
