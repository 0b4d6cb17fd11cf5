"""A real etcd, kube-apiserver and controller manager, on the loopback of a network namespace."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

from tests.helm.chart import CHART, NAMESPACE, RELEASE, require, run
from tests.processes import until

SERVER = "https://127.0.0.1:6443"


@contextmanager
def daemon(host, folder, program, *args):
    with (folder / f"{program}.log").open("w") as log:
        command = [*host.prefix, program, *map(str, args)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]}, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def fetch(host, url, body=None, headers=None, method=None, tls=None, timeout=10):
    """Asks from that host. A status other than 2xx raises OSError."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers or {}, method=method)
    try:
        with host.entered(), opener.open(request, timeout=timeout) as reply:
            return SimpleNamespace(text=reply.read().decode(), headers=reply.headers)
    except urllib.error.HTTPError as error:
        raise OSError(f"{url} answered {error.code}: {error.read().decode()}") from None


class ControlPlane:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        self.token = secrets.token_hex(16)
        self.config = folder / "kubeconfig"
        self._env = {"HOME": str(folder), "KUBECONFIG": str(self.config)}
        self._tls = None

    def api(self, path, method="GET", body=None):
        self._tls = self._tls or ssl.create_default_context(cafile=self.folder / "apiserver.crt")
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        return json.loads(fetch(self.host, SERVER + path, body, headers, method, self._tls, 60).text)

    def list(self, kind, group="api/v1", namespace=NAMESPACE):
        return self.api(f"/{group}/namespaces/{namespace}/{kind}")["items"]

    def secret(self, name=RELEASE, namespace=NAMESPACE):
        data = self.api(f"/api/v1/namespaces/{namespace}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def kubectl(self, *args, namespace=NAMESPACE, given=None):
        return run(*self.host.prefix, "kubectl", "--namespace", namespace, *args, given=given, env=self._env)

    def helm(self, *args, namespace=NAMESPACE, given=None):
        return run(*self.host.prefix, "helm", "--namespace", namespace, *args, given=given, env=self._env)

    def install(self, values, namespace=NAMESPACE, *flags, chart=CHART):
        """Installs the chart, or upgrades the release if it exists."""
        self.helm(
            "upgrade", "--install", RELEASE, chart, "-f", "-", *flags, namespace=namespace, given=json.dumps(values)
        )

    def add_namespace(self, name, level="restricted"):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        self.api("/api/v1/namespaces", "POST", {"metadata": {"name": name, "labels": labels}})
        until(lambda: self.list("serviceaccounts", namespace=name), "the namespace has its service account")
        return name

    def is_up(self):
        with suppress(OSError):
            self.api("/api/v1/namespaces/default/services/kubernetes")
            return True


@contextmanager
def control_plane(host, folder):
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl")
    plane = ControlPlane(host, folder)
    (folder / "tokens").write_text(f"{plane.token},admin,admin,system:masters\n")
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", folder / "accounts.key")
    cluster = {"server": SERVER, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": plane.token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    plane.config.touch(0o600)
    plane.config.write_text(json.dumps(config))
    commands = [
        "etcd --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
        """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=test
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key""",
    ]
    controllers = """kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
        --controllers=deployment,replicaset,serviceaccount,disruption,garbagecollector"""
    with ExitStack() as stack:
        for command in commands:
            stack.enter_context(daemon(host, folder, *command.split()))
        until(plane.is_up, f"the API server answers (its log is in {folder})")
        stack.enter_context(daemon(host, folder, *controllers.split()))
        yield plane
