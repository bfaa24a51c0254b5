"""The build finds usable tools, or fails with an actionable one-line error."""

import os
import shutil
import subprocess

import pytest
from harness import ROOT


def write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return str(path)


def make_fake_compiler(version, compiler, directory):
    return write_script(
        directory / compiler, f'exec {compiler} -w -U__GNUC__ -D__GNUC__={version} "$@"'
    )


def get_error_output(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 1
    return result.stderr


def test_run_rejects_an_old_gcc(tmp_path):
    text = get_error_output(ROOT / "run", "--version", CC=make_fake_compiler(15, "gcc", tmp_path))
    assert "needs GCC 16" in text and "CMake" not in text


def test_run_rejects_an_old_cmake(tmp_path):
    write_script(tmp_path / "cmake", "echo cmake version 4.3.9")
    text = get_error_output(ROOT / "run", "--version", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "needs CMake 4.4 or later on PATH; found 4.3.9" in text and "GCC" not in text


def test_cmake_rejects_an_old_gcc(tmp_path):
    text = get_error_output(
        "cmake", "-S", ROOT, "-B", tmp_path / "b", CC=make_fake_compiler(15, "gcc", tmp_path)
    )
    assert "needs GCC 16" in text


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_unsupported_host_compiler_gives_a_one_line_error(tmp_path):
    host = make_fake_compiler(99, "g++", tmp_path)
    text = get_error_output("cmake", "-S", ROOT, "-B", tmp_path / "b", CUDAHOSTCXX=host)
    _heading, suggestion = text.strip().splitlines()
    assert "set CUDAHOSTCXX" in suggestion and "newer CUDA toolkit" in suggestion


@pytest.mark.parametrize(
    "max_version, variables, expected",
    [
        (99, {}, ""),
        (97, {}, "g++-97"),
        (95, {}, "g++-90"),
        (0, {}, ""),
        (97, {"CUDAHOSTCXX": "explicit"}, "explicit"),
    ],
)
def test_the_newest_accepted_host_compiler_is_chosen(tmp_path, max_version, variables, expected):
    for name, version in {"g++": 99, "g++-90": 90, "g++-97": 97, "g++-98": 98}.items():
        write_script(tmp_path / name, f"echo {version}")
    check_version = f'[ "$("$host" -dumpversion | cut -d. -f1)" -le {max_version} ]'
    nvcc = write_script(
        tmp_path / "nvcc", f'host=g++; [ "$1" = -ccbin ] && host=$2; {check_version}'
    )
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDAHOSTCXX": ""}
    command = [ROOT / "cmake" / "find-cuda-host-compiler", nvcc]
    output = subprocess.check_output(command, env=environment | variables, text=True)
    assert os.path.basename(output.strip()) == expected


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cmake_finds_a_host_compiler_when_nvcc_rejects_the_default(tmp_path):
    too_new = make_fake_compiler(99, "g++", tmp_path)
    default = f'case "$*" in *ccbin* | *compiler-bindir*) ;; *) set -- -ccbin {too_new} "$@"; esac'
    nvcc = write_script(tmp_path / "nvcc", f'{default}\nexec nvcc "$@"')
    environment = {name: value for name, value in os.environ.items() if name != "CUDAHOSTCXX"}
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "b", f"-DCUDAToolkit_NVCC_EXECUTABLE={nvcc}"]
    assert "CUDA backend: on" in subprocess.check_output(command, env=environment, text=True)
    assert (
        f"{nvcc} -forward-unknown-to-host-compiler -ccbin="
        in (tmp_path / "b" / "compile_commands.json").read_text()
    )
