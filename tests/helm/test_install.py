"""The real helm against a real API server. Nothing runs these Pods, so they stay Pending."""

import json

import pytest
import yaml

from tests.helm.chart import CHART, EXAMPLES, NAMESPACE, RELEASE, Failed, render
from tests.processes import until

GPU_VALUES = yaml.safe_load((CHART / "examples/flux.yaml").read_text()) | {"ingress": {"enabled": True}}


def admitted(plane, namespace, count):
    """helm succeeds even when Pod Security turns the Pods away, so only they are proof."""
    until(lambda: len(plane.list("pods", namespace=namespace)) >= count, f"{count} Pods exist", 60)
    return {pod["metadata"]["name"] for pod in plane.list("pods", namespace=namespace)}


def generations(plane, namespace):
    deployments = plane.list("deployments", "apis/apps/v1", namespace)
    return {each["metadata"]["name"]: each["metadata"]["generation"] for each in deployments}


def test_an_upgrade_keeps_the_secrets_and_replaces_only_what_changed(plane):
    namespace = plane.add_namespace("upgraded")
    plane.install(GPU_VALUES | {"secrets": {"hubToken": "hf_token\n"}}, namespace)
    pods, secret = admitted(plane, namespace, 6), plane.secret(namespace=namespace)
    assert secret["hub-token"] == "hf_token"
    assert len(secret["api-key"]) >= 32 and len(secret["cluster-secret"]) >= 32

    before = generations(plane, namespace)
    plane.install(GPU_VALUES | {"models": GPU_VALUES["models"] | {"chat": {"source": "org/chat"}}}, namespace)
    (added,) = admitted(plane, namespace, 7) - pods
    assert added.startswith("baton-chat-mixed-")
    assert plane.secret(namespace=namespace) == secret
    assert before.items() <= generations(plane, namespace).items()

    plane.install(GPU_VALUES | {"secrets": {"apiKey": "a new key"}}, namespace)
    assert plane.secret(namespace=namespace) == secret | {"api-key": "a new key"}
    assert [name for name, count in generations(plane, namespace).items() if count != before[name]] == ["baton-router"]

    plane.helm("uninstall", RELEASE, namespace=namespace)
    assert not generations(plane, namespace)


def pods_of(objects):
    templates = [each["spec"]["template"] for each in objects.all("Deployment")]
    for cluster in objects.all("RayCluster"):
        spec = cluster["spec"]
        templates += [group["template"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"] | {"name": "any"}, "spec": each["spec"]}
        for each in templates
    ]


@pytest.fixture(scope="module")
def submit(plane):
    namespace = plane.add_namespace("dry")

    def submit(objects):
        """The objects of Kubernetes' own kinds, and the Pods that controllers would make."""
        own = [each for each in objects if each["apiVersion"].endswith((".k8s.io/v1", "apps/v1", "policy/v1"))]
        own = [each for each in own if each["kind"] != "HTTPRoute"]
        items = own + [each for each in objects if each["apiVersion"] == "v1"] + pods_of(objects)
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        given = given.replace(f'"namespace": "{NAMESPACE}"', f'"namespace": "{namespace}"')
        flags = "--dry-run=server", "--warnings-as-errors", "--validate=strict"
        return plane.kubectl("create", *flags, "-f", "-", namespace=namespace, given=given)

    return submit


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_passes_the_restricted_level(submit, example):
    assert "pod/any created" in submit(render(example))


def test_the_longest_names_still_fit(submit):
    pools = {"p" * 29 + last: {"ranks": {"mixed": 1}} for last in "12"}
    objects = render({"models": {"m" * 30: {"source": "org/model", "pools": pools}}}, release="r" * 53)
    assert len({each["metadata"]["name"] for each in objects.all("Deployment")}) == 3
    assert "pod/any created" in submit(objects)


def test_rdma_is_outside_the_restricted_level(submit):
    with pytest.raises(Failed, match=r'violates? PodSecurity "restricted.*IPC_LOCK'):
        submit(render({"nodes": {"rdmaDevices": {"rdma/ib": 1}}}))
