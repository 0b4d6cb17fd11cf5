"""Every native back end that this machine can run, on its own instructions or else on emulated ones."""

import functools
import hashlib
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import node.kernels
from node.kernels.cpu.backend import NativeKernels
from node.kernels.cpu.library import Level, Library, Unavailable

SOURCES = Path(node.kernels.__file__).parent / "cpu/csrc"
EMULATION = Path(__file__).with_name("emulation.h")
BUILD = Path(__file__).parents[3] / "build"
VARIANTS = [
    pytest.param(level, dtype, id=f"{level.name.lower()}-{str(dtype).removeprefix('torch.')}")
    for level, dtype in [
        *((level, d) for level in (Level.AVX2, Level.AVX512) for d in (torch.float32, torch.bfloat16, torch.float16)),
        (Level.AVX512_BF16, torch.bfloat16),
    ]
]


def installed_library() -> Library:
    try:
        library = Library()
    except Unavailable as why:
        pytest.skip(str(why))
    if library.level < Level.AVX2:
        pytest.skip("this CPU lacks AVX2")
    return library


@functools.cache
def emulated_library() -> Library:
    """It is slow to compile, so it is kept in `build/` under a hash of its sources."""
    contents = (file.read_bytes() for file in [*sorted(SOURCES.iterdir()), EMULATION, Path(__file__)])
    path = BUILD / f"emulated-{hashlib.sha256(b''.join(contents)).hexdigest()[:16]}.so"
    with FileLock(BUILD / "emulated.lock"):
        if not path.exists():
            flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Og", "-ffp-contract=off", "-Wno-psabi"]
            # The AVX2 kernels are never run from this library, so a third of the compiling can go.
            sources = [source for source in SOURCES.glob("*.c") if source.name != "avx2.c"]
            defines = [f'-DEMULATION="{EMULATION}"', "-Drun_avx2=run_avx512"]
            subprocess.run(["cc", *flags, *defines, *sources, "-o", path.with_suffix(".part"), "-lm"], check=True)
            path.with_suffix(".part").rename(path)
    return Library(str(path))


def native_kernels(level: Level, dtype: torch.dtype) -> NativeKernels:
    """Weights have one layout for AVX2 and the other for AVX-512, so that every machine tests both."""
    library = installed_library()
    library = library if library.level >= level else emulated_library()
    library.one_stream = level > Level.AVX2
    return NativeKernels(library, level, dtype)
