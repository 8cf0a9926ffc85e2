"""Kernel sets that this processor may be unable to run, checked against the portable set."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from glisk.backends.cpu import _kernels, machine

SOURCES, SUPPORT = Path(__file__).parents[1] / "csrc", Path(__file__).parent / "support"
FLAGS = [
    "-std=c++20",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    f"-I{SOURCES}",
]


def build(compiler, folder, kernel_set, flags, *defines):
    shared = [
        SOURCES / f"{stem}.cpp" for stem in ("pool", "dispatch", "selfcheck", "sets/portable")
    ]
    jobs = {kernel_set: flags} | dict.fromkeys([*shared, SUPPORT / "check_set.cpp"], defines)

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([compiler, *FLAGS, *jobs[source], "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(4) as pool:
        objects = list(pool.map(compile_one, jobs))
    subprocess.run([compiler, "-static", "-pthread", *objects, "-o", folder / "check"], check=True)
    return folder / "check"


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(tmp_path):
    defines = "-DGLISK_HAS_NEON", "-DSET=kNeon"
    program = build(
        "aarch64-linux-gnu-g++",
        tmp_path,
        SOURCES / "sets/neon.cpp",
        ["-march=armv8.2-a+dotprod"],
        *defines,
    )

    def run(processor, rounds):
        return subprocess.check_output(
            ["qemu-aarch64", "-cpu", processor, program, rounds], text=True
        )

    assert run("neoverse-n1", "48") == "runnable: neon portable\nagrees\n"
    assert run("cortex-a72", "0").startswith("runnable: portable\n")


@pytest.mark.skipif(
    platform.system() != "Linux"
    or " avx2" not in Path("/proc/cpuinfo").read_text()
    or not shutil.which("g++"),
    reason="needs g++ and AVX2 on Linux",
)
def test_avxvnni_through_a_scalar_model_of_its_instructions(tmp_path):
    flags = ["-mavx2", "-mfma", "-include", str(SUPPORT / "avxvnni_model.h")]
    program = build("g++", tmp_path, SOURCES / "sets/avxvnni.cpp", flags, "-DSET=kAvxVnni")
    assert subprocess.check_output([program, "200"], text=True).endswith("\nagrees\n")


@pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("g++"), reason="needs g++")
def test_the_check_at_start_finds_a_fault_in_any_recipe_short_or_long(tmp_path):
    program = build("g++", tmp_path, SUPPORT / "faulty_set.cpp", [], "-DSET=kFaulty", "-O0")

    def agrees(recipe, inputs):
        fault = {"FAULTY_RECIPE": str(recipe.value), "FAULTY_INPUTS": str(inputs)}
        rounds = str(machine.SELF_CHECK_ROUNDS)
        return subprocess.check_output([program, rounds], env=fault).endswith(b"agrees\n")

    for recipe in _kernels.Recipe:
        assert [agrees(recipe, inputs) for inputs in (0, 2049, 10**6)] == [False, False, True]
