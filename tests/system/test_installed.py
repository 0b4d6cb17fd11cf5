"""Baton as a wheel, in environments outside the checkout that borrow this one's packages."""

import importlib.metadata
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.processes import router, serve
from tests.system.calls import stream

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def python(*args):
    subprocess.run([sys.executable, "-m", *map(str, args)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution of a clean copy, so that a file missing from either shows."""
    source = tmp_path_factory.mktemp("build") / "source"
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "__pycache__", "tests")
    shutil.copytree(ROOT, source, ignore=litter)
    python("build", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def needed(requirements):
    """The installed distributions that these requirements bring along."""
    found, waiting = {}, [(Requirement(text), {""}) for text in requirements]
    while waiting:
        requirement, extras = waiting.pop()
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            distribution = importlib.metadata.distribution(requirement.name)
            if (key := (distribution.name, *sorted(requirement.extras))) not in found:
                found[key] = distribution
                waiting += [(Requirement(text), {"", *requirement.extras}) for text in distribution.requires or ()]
    return found.values()


def install(folder, wheel, requirements):
    """Gives the options that run `baton` from a new environment, which has these requirements and nothing else."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    tops = {file.parts[0]: each for each in needed(requirements) for file in each.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(tops[name].locate_file(name))
    python("pip", "--python", folder / "bin/python", "install", "--quiet", "--no-deps", "--no-index", wheel)
    return {"command": [folder / "bin/baton"], "cwd": folder, "env": {"PYTHONPATH": ""}}


def test_the_wheel_serves_with_native_kernels_and_its_router_needs_only_its_group(wheel, tiny, tmp_path):
    full = install(tmp_path / "full", wheel, PROJECT["project"]["dependencies"])
    lean = install(tmp_path / "lean", wheel, PROJECT["dependency-groups"]["router"])
    assert not list(lean["cwd"].glob("lib/*/site-packages/torch"))
    with serve(tiny, "--ranks", "mixed=1", "--served-model-name", "tiny", **full) as server:
        (rank,) = server.started().ranks()
        if platform.machine() == "x86_64":
            server.expect("AVX.* kernels")
            assert f"{full['cwd']}/lib" in Path(f"/proc/{rank['pid']}/maps").read_text()
        with router([], "--rank", rank["address"], **lean) as second:
            second.started().until_ranks(1)
            assert stream(second) == stream(server)
            assert "<script" in second.http("/")[1]
            body = {"messages": [{"role": "user", "content": "Yes?"}], "guided_choice": ["yes"]}
            assert '"content":"yes"' in second.http("/v1/chat/completions", body)[1]
