"""The conformance tests, cross-compiled for Arm and run on the NEON kernels in an emulator."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT

TARGET = "aarch64-linux-gnu"
COMPILER, LINKER, EMULATOR = ["clang-22", f"--target={TARGET}"], f"{TARGET}-ld", "qemu-aarch64"
FLAGS = "-std=c23 -O2 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -Wall -Wextra -Werror"
FLAGS += " -Wno-missing-field-initializers -ffunction-sections -I. -Itests/kernels/arm"
FLAGS += ' -idirafter /usr/include -DGALLOP_SOURCE_DIR=""'
SOURCES = [
    "base/bytes.c",
    "base/error.c",
    "base/file.c",
    "base/mem.c",
    "base/system.c",
    "kernels/batch/*.c",
    "kernels/quantization/*.c",
    "kernels/check/*.c",
    "kernels/cpu/*.c",
    "kernels/reference/*.c",
    "tests/kernels/test_backend.c",
    "tests/support/schedules.c",
]
ISA_FLAGS = [["-DCPU_ISA=portable", "-O1"], ["-DCPU_ISA=neon", "-march=armv8.2-a+dotprod"]]

if not all(map(shutil.which, [COMPILER[0], LINKER, EMULATOR])):
    pytest.skip(f"needs {COMPILER[0]}, {LINKER} and {EMULATOR}", allow_module_level=True)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    build_directory = tmp_path_factory.mktemp("arm")
    jobs = [[path] for pattern in SOURCES for path in ROOT.glob(pattern)]
    jobs += [[path, *flags] for path in ROOT.glob("kernels/cpu/simd/*.c") for flags in ISA_FLAGS]
    objects = [build_directory / f"{i}.o" for i in range(len(jobs))]

    def compile_object(job, out):
        subprocess.run([*COMPILER, *FLAGS.split(), "-c", *job, "-o", out], cwd=ROOT, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_object, jobs, objects))
    without_cuda = "-Wl,--gc-sections,--defsym=backend_cuda=backend_reference"
    link = [*COMPILER, "-static", without_cuda, *objects, "-lm", "-o", build_directory / "backend"]
    subprocess.run(link, check=True)
    return build_directory / "backend"


def run_emulated(program, cpu_model):
    environment = os.environ | {"GALLOP_CPU": "neon", "GALLOP_TEST_BACKEND": "cpu"}
    command = [EMULATOR, "-cpu", cpu_model, program]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_neon_kernels_conform(program):
    result = run_emulated(program, "neoverse-n1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "bits_are_the_same_with_quantized_weights" in result.stdout


def test_neon_is_unavailable_without_dot_product_extension(program):
    result = run_emulated(program, "cortex-a72")
    assert result.returncode == 77  # skipped: unsupported instruction set
