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

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "gemma_engine" / "kernels"
OPTIONS = "-std=c++17 -O1 -pthread -ffp-contract=off -fno-strict-aliasing -Wno-psabi -DGEMMA_CHECKS_ONLY"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all -DGEMMA_CHECKS_ONLY"


def build_self_test(folder, variant, flags, compiler="g++", emulator=()):
    """Gives a function that runs it."""
    for tool in (compiler, *emulator[:1]):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    sources = [
        path for path in SOURCES.glob("*.cc") if path.name not in ("arguments.cc", "ffi.cc", "limits.cc")
    ]
    command = [compiler, *OPTIONS.split(), *flags, f'-DGEMMA_ISA_HEADER="isa/{variant}.h"']
    halves = [HERE / "self_test_main.cc", *sorted(sources)[::2]], sorted(sources)[1::2]
    for compiling in [subprocess.Popen([*command, "-c", *half], cwd=folder) for half in halves]:
        assert compiling.wait() == 0
    subprocess.run([*command, *folder.glob("*.o"), "-o", folder / "self_test"], check=True)

    def run(bf16, threads=3, nodes=1):
        command = [*emulator, folder / "self_test", str(int(bf16)), str(threads), str(nodes)]
        return np.frombuffer(subprocess.check_output(command, timeout=120), np.float32)

    return run


def assert_same_bits(results, bf16):
    """As the slowest vector kernels of this CPU give, if it has any."""
    assert kernels.agrees_with_portable(results, bf16)
    for variant in kernels.runnable_variants()[-2:-1]:
        assert results.tobytes() == kernels.run_self_test(variant, bf16).tobytes()


@pytest.mark.parametrize(("variant", "features"), [("neon", "+dotprod"), ("i8mm", "+dotprod+i8mm")])
def test_arm_under_qemu(tmp_path, variant, features):
    flags = ["-static", f"-march=armv8.2-a{features}"]
    run = build_self_test(tmp_path, variant, flags, "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "max"])
    for bf16 in (False, True):
        assert_same_bits(run(bf16), bf16)


@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="SIMDe is not installed")
@pytest.mark.parametrize("variant", ["avx512bw", "avx512", "avx512bf16", "amx"])
def test_x86_on_emulated_intrinsics(tmp_path, variant):
    if variant in kernels.runnable_variants() and "GEMMA_SERVE_TEST_EMULATE_ALL" not in os.environ:
        pytest.skip("this CPU runs it")
    run = build_self_test(tmp_path, variant, [f"-I{HERE / 'emulated'}"])
    assert_same_bits(run(False), False)
    assert kernels.agrees_with_portable(run(True), True)
    if variant != "amx":
        assert_same_bits(run(True), True)


@pytest.mark.skipif("avx2" not in kernels.runnable_variants(), reason="this CPU lacks AVX2")
def test_zen_2s_tile_on_any_cpu_with_avx2(tmp_path):
    run = build_self_test(tmp_path, "zen2", ["-mavx2", "-mfma", "-mf16c"])
    for bf16 in (False, True):
        assert_same_bits(run(bf16), bf16)


def test_the_pool_has_no_race_and_no_count_of_threads_or_nodes_changes_a_bit(tmp_path):
    # Without randomised addresses, which the sanitizer cannot cope with on newer kernels.
    run = build_self_test(
        tmp_path, "portable", ["-fsanitize=thread", "-Wno-tsan"], emulator=["setarch", "-R"]
    )
    for threads, nodes in [(2, 1), (2, 2), (11, 4), (24, 6), (128, 1), (128, 2)]:
        assert run(False, threads, nodes).tobytes() == kernels.run_self_test("portable", False).tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cmake"), reason="needs x86 and CMake")
@pytest.mark.parametrize("old", ["g++", "as"])
def test_a_compiler_or_an_assembler_without_amx_builds_the_rest(tmp_path, old):
    scripts = {
        "g++": 'case "$*" in *-mamx*) exit 1;; esac; exec g++ "$@"',
        "as": 'for last; do :; done; grep -q tilerelease "$last" && exit 1; exec as "$@"',
    }
    (tools := tmp_path / "tools").mkdir()
    for name, script in {"g++": f'exec g++ -B {tools} "$@"', old: scripts[old]}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    compiler = tools / "g++"
    defines = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    subprocess.run(["cmake", "-S", SOURCES, "-B", tmp_path, *defines], check=True)
    targets = {path.stem for path in tmp_path.glob("CMakeFiles/*.dir")}
    assert targets == {"common", "portable", "avx2", "zen2", "avx512bw", "avx512", "avx512bf16"}


@pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("cmake"), reason="needs Linux and CMake")
def test_the_kernel_tests_run_clean_under_the_sanitizers(tmp_path):
    defines = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_FLAGS=-O1 {SANITIZERS}"]
    subprocess.run(["cmake", "-S", SOURCES, "-B", tmp_path, "-DCMAKE_CXX_COMPILER=g++", *defines], check=True)
    variants = {kernels.runnable_variants()[0], "portable"}  # the others differ only in their tiles
    subprocess.run(["cmake", "--build", tmp_path, "-j2", "--target", *variants], check=True)

    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second lets the first intercept exceptions
    ]
    tests = [str(HERE.parent / "ops"), str(HERE.parent / "sampling" / "test_sampling.py")]
    program = (
        f"import sys, pytest; from gemma_engine import kernels; kernels.__path__ = [{str(tmp_path)!r}];"
        f"sys.exit(pytest.main(['-qs', *{tests!r}]))"
    )
    options = "detect_leaks=0:malloc_context_size=0"  # a stack trace for each of XLA's allocations is slow
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
