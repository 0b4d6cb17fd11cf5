"""A release of the first chart, on a real API server, takes today's chart, and can go back. Its Pods stay Pending."""

import yaml

from tests.helm.chart import RELEASE
from tests.helm.test_install import admitted
from tests.processes import until
from tests.released import released_files

KINDS = {
    "deployments": "apis/apps/v1",
    "services": "api/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
}
DIGEST = "sha256:" + "ab" * 32
POD = {
    "image": {"digest": DIGEST},
    "initContainers": [{"name": "fetch", "command": ["true"]}],
    "envFrom": [{"configMapRef": {"name": "settings"}}],
    "podSecurityContext": {"runAsUser": 2000, "fsGroup": None},
}


def test_the_first_charts_release_upgrades_in_place_and_rolls_back(plane, tmp_path):
    old, namespace = released_files("882137e", tmp_path, "helm") / "helm", plane.add_namespace("from-first")
    values = yaml.safe_load((old / "examples/flux.yaml").read_text())
    plane.install(values, namespace, chart=old)
    admitted(plane, namespace, 6)

    def lasting():
        """No object is made anew, the Service keeps its address, and clients keep their key."""
        objects = [each for kind, group in KINDS.items() for each in plane.list(kind, group, namespace)]
        named = {each["metadata"]["uid"]: each["spec"].get("clusterIP") for each in objects}
        return named, plane.secret(namespace=namespace)

    def deployments():
        return {each["metadata"]["name"]: each["spec"] for each in plane.list("deployments", "apis/apps/v1", namespace)}

    def scalers():
        return plane.list("horizontalpodautoscalers", "apis/autoscaling/v2", namespace)

    before, first = lasting(), deployments()
    # With --reuse-values, the templates get the old chart's defaults, which lack every value that is newer.
    for given, flags in (({}, ["--reuse-values"]), (values, [])):
        plane.install(given, namespace, *flags)
        assert lasting() == before
        for name, spec in deployments().items():
            (now,), (then,) = (each["template"]["spec"]["containers"] for each in (spec, first[name]))
            assert spec["replicas"] == first[name]["replicas"] and all(each in now["env"] for each in then["env"])
            assert all(now.get(field) == then.get(field) for field in ("image", "args", "resources"))

    scaled = {"autoscaling": {"maxReplicas": 5}}
    plane.install(values | {"nodes": values.get("nodes", {}) | POD, "router": POD | scaled}, namespace)

    def new_pods():
        pods = plane.list("pods", namespace=namespace)
        return [pod for pod in pods if pod["spec"]["containers"][0]["image"].endswith(DIGEST)]

    until(lambda: len({pod["metadata"]["generateName"] for pod in new_pods()}) == len(first), "new Pods are admitted")
    for spec in (pod["spec"] for pod in new_pods()):
        assert spec["initContainers"][0]["image"].endswith(DIGEST) and spec["containers"][0]["envFrom"]
        assert spec["securityContext"]["runAsUser"] == 2000 and "fsGroup" not in spec["securityContext"]
    [scaler] = (each["spec"] for each in scalers())
    assert (scaler["scaleTargetRef"]["name"], scaler["minReplicas"], scaler["maxReplicas"]) == ("baton-router", 2, 5)
    assert lasting() == before

    plane.helm("rollback", RELEASE, 1, namespace=namespace)
    assert (lasting(), deployments(), scalers()) == (before, first, [])
    plane.helm("uninstall", RELEASE, namespace=namespace)
