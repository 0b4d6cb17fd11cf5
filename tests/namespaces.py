"""Several hosts on one machine: network namespaces on a switch of their own. The machine's network is not touched."""

import ctypes
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Host:
    def __init__(self, switch, number):
        self.name = f"{switch}-{number}"
        self.address = f"10.77.0.{number}"
        self.prefix = ("ip", "netns", "exec", self.name)  # runs a command on this host, under the same pid
        self._switch, self._port = switch, f"port{number}"

    def _plug_in(self):
        _ip(f"-n {self._switch} link add {self._port} up type veth peer name eth0 netns {self.name}")
        _ip(f"-n {self.name} address add {self.address}/24 dev eth0")
        _ip(f"-n {self.name} link set eth0 up")
        _ip(f"-n {self.name} link set lo up")
        self.heal()

    def cut_off(self):
        """Its packets vanish, and nobody is told."""
        _ip(f"-n {self._switch} link set {self._port} nomaster")

    def heal(self):
        _ip(f"-n {self._switch} link set {self._port} master switch")

    @contextmanager
    def entered(self):
        """Puts the calling thread on this host, with the sockets, threads and processes that it makes meanwhile."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.name).open() as there:
            _join(there)
            try:
                yield self
            finally:
                _join(home)


@contextmanager
def hosts(count):
    """Gives `count` hosts that reach each other. It takes root and iproute2, and skips the test without them."""
    switch = f"baton-{secrets.token_hex(3)}"
    with ExitStack() as stack:

        def add(name):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")

        try:
            add(switch)
        except (OSError, subprocess.CalledProcessError) as error:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"network namespaces need root and iproute2: {getattr(error, 'stderr', error)}")
        _ip(f"-n {switch} link add switch up type bridge")
        made = [Host(switch, number) for number in range(1, count + 1)]
        for host in made:
            add(host.name)
            host._plug_in()
        yield made
