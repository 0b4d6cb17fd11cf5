"""Builds the CPU kernels. The rest of the project is declared in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("node/kernels/cpu/csrc")

# A plain shared library that ctypes loads, so it needs neither Python's headers nor torch's.
kernels = Extension(
    "node.kernels.cpu._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    # Without contraction, only the source decides which roundings happen, so every path through it gives the same bits.
    extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # with no compiler, Baton still installs, and runs the reference kernels
)

setup(
    ext_modules=[kernels] * (platform.machine().lower() in ("x86_64", "amd64")),
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
