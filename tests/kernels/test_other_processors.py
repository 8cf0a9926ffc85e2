"""Kernel sets that this processor may be unable to run, checked against the portable set."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.paths import ROOT, TESTS

from glisk.backends.cpu import _kernels, machine

SOURCES, SUPPORT = ROOT / "csrc", TESTS / "support/kernels"
FLAGS = [
    "-std=c++20",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    f"-I{SOURCES}",
]


def build(compiler, folder, kernel_set, flags, *defines):
    shared = [SOURCES / f"{stem}.cpp" for stem in ("pool", "dispatch", "selfcheck", "isa/portable")]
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
@pytest.mark.parametrize(
    ("name", "extensions", "processor", "older"),
    [
        ("neon", "+dotprod", "neoverse-n1", "cortex-a72"),
        ("i8mm", "+dotprod+i8mm", "max", "neoverse-n1"),
    ],
)
def test_arm_under_emulation(tmp_path, name, extensions, processor, older):
    defines = f"-DGLISK_HAS_{name.upper()}", f"-DSET=k{name.capitalize()}"
    program = build(
        "aarch64-linux-gnu-g++",
        tmp_path,
        SOURCES / f"isa/{name}.cpp",
        [f"-march=armv8.2-a{extensions}"],
        *defines,
    )

    def run(processor, rounds):
        return subprocess.check_output(
            ["qemu-aarch64", "-cpu", processor, program, rounds], text=True
        )

    assert run(processor, "36") == f"runnable: {name} portable\nagrees\n"
    assert run(older, "0").startswith("runnable: portable\n")


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("name", "constant"), [("amx", "kAmx"), ("avx512", "kAvx512")])
def test_512_bit_sets_through_a_model_of_their_instructions(tmp_path, name, constant):
    """AMX's set has all of AVX-512 VNNI's kernels but for two."""
    copy = shutil.copytree(SOURCES, tmp_path / "csrc")
    shutil.copy(SUPPORT / "x86_512_model.h", copy / "isa/x86_512.h")
    for header in ("x86_vnni.h", "x86_short_sums.h"):
        (copy / "isa" / header).write_text("")
    flags = ["-O1", "-Wno-psabi", f"-DSHORT_SUMS={int(name == 'avx512')}"]
    flags += ["-include", str(SUPPORT / "amx_model.h")]
    program = build("g++", tmp_path, copy / f"isa/{name}.cpp", flags, f"-DSET={constant}")
    assert subprocess.check_output([program, "60"], text=True).endswith("\nagrees\n")


@pytest.mark.skipif(
    platform.system() != "Linux"
    or " avx2" not in Path("/proc/cpuinfo").read_text()
    or not shutil.which("g++"),
    reason="needs g++ and AVX2 on Linux",
)
def test_avxvnni_through_a_scalar_model_of_its_instructions(tmp_path):
    flags = ["-mavx2", "-mfma", "-include", str(SUPPORT / "avxvnni_model.h")]
    program = build("g++", tmp_path, SOURCES / "isa/avxvnni.cpp", flags, "-DSET=kAvxVnni")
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
