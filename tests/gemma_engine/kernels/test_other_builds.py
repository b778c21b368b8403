"""The kernels built for CPUs that this machine may not have, and built under the sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gemma_engine import kernels

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "gemma_engine" / "kernels"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def run_probe(folder, variant, flags, compiler="g++", emulator=()):
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    sources = [path for path in SOURCES.glob("*.cc") if path.name not in ("ffi.cc", "limits.cc")]
    options = [
        "-std=c++17",
        "-O1",
        "-pthread",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-Wno-psabi",
        *flags,
    ]
    header = f'-DGEMMA_ISA_HEADER="isa/{variant}.h"'
    subprocess.run(
        [compiler, *options, header, *sources, HERE / "probe_main.cc", "-o", folder / "probe"], check=True
    )
    return np.frombuffer(subprocess.check_output([*emulator, folder / "probe"], timeout=120), np.float32)


def test_neon_under_qemu(tmp_path):
    flags = ["-static", "-march=armv8.2-a+dotprod"]
    results = run_probe(tmp_path, "neon", flags, "aarch64-linux-gnu-g++", ["qemu-aarch64"])
    assert kernels.agrees_with_portable(results)


@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="SIMDe is not installed")
def test_avx512_on_emulated_intrinsics(tmp_path):
    assert kernels.agrees_with_portable(run_probe(tmp_path, "avx512", [f"-I{HERE / 'emulated'}"]))


@pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("cmake"), reason="needs Linux and CMake")
def test_the_kernel_tests_run_clean_under_the_sanitizers(tmp_path):
    defines = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_FLAGS=-O1 {SANITIZERS}"]
    subprocess.run(["cmake", "-S", SOURCES, "-B", tmp_path, "-DCMAKE_CXX_COMPILER=g++", *defines], check=True)
    subprocess.run(
        ["cmake", "--build", tmp_path, "-j2", "--target", *kernels.runnable_variants()], check=True
    )

    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second lets the first intercept exceptions
    ]
    tests = [str(HERE.parent / "ops" / "test_ops.py"), str(HERE / "test_selection.py")]
    program = (
        f"import sys, pytest; from gemma_engine import kernels; kernels.__path__ = [{str(tmp_path)!r}];"
        f"sys.exit(pytest.main(['-qs', *{tests!r}]))"
    )
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
