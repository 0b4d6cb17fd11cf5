"""Renders the chart with the real helm."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

CHART = Path(__file__).parents[2] / "helm"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
RELEASE, NAMESPACE = "baton", "serving"
MONITORING = {"podMonitor": True, "alerts": True, "dashboard": True, "prometheusUrl": "http://127.0.0.1:9090"}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {', '.join(missing)}; see .ci/install-tools")


class Failed(Exception):
    """A program's complaint."""


def run(*command, given=None, env=None):
    """Gives the program none of this shell's variables, so that it finds no cluster but the test's own."""
    env = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"} | (env or {})
    done = subprocess.run(list(map(str, command)), input=given, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


class Objects(list):
    def all(self, kind):
        return [each for each in self if each["kind"] == kind]

    def one(self, kind, suffix=""):
        (found,) = (each for each in self.all(kind) if each["metadata"]["name"].endswith(suffix))
        return found

    def pod(self, suffix):
        return self.one("Deployment", suffix)["spec"]["template"]


def render(values, release=RELEASE):
    require("helm")
    given = values.read_text() if isinstance(values, Path) else json.dumps(values)
    text = run("helm", "template", release, CHART, "--namespace", NAMESPACE, "--values", "-", given=given)
    return Objects(filter(None, yaml.safe_load_all(text)))
