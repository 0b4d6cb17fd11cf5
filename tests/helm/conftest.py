import pytest

from tests.helm.chart import NAMESPACE
from tests.helm.control_plane import control_plane
from tests.helm.kubelet import kubelet
from tests.helm.release import SMALL, Release
from tests.namespaces import hosts
from tests.node.text.checkpoints import make_checkpoint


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
    weights = tmp_path_factory.mktemp("weights")
    make_checkpoint(weights / "old", "llama3", seed=1)
    make_checkpoint(weights / "new", "llama3", seed=2)
    plane.add_namespace(NAMESPACE)
    with kubelet(plane, network[1:], {"weights": weights}) as stand_in:
        made = Release(plane, stand_in)
        made.until_whole()
        yield made


@pytest.fixture(scope="package")
def full_release(release):
    """Adds an image model, and a text model whose ranks share a pod's memory."""
    from tests.node.diffusion.pipelines import save_stable_diffusion

    save_stable_diffusion(release.kubelet.claims["weights"] / "pipeline")
    pair = {"ranks": {"prefill": 1, "decode": 1}, "flags": {"kv-host-gib": 0.01}}
    release.values["models"] |= {
        "pair": SMALL | {"source": "/mnt/old", "pools": {"all": pair}},
        "draw": {"source": "/mnt/pipeline", "pools": {"all": {"ranks": {"encode": 1, "denoise": 1, "vae": 1}}}},
    }
    release.apply()
    release.until_whole()
    return release
