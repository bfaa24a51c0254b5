"""After each installation method, gallop serve and gallop bench use the installed files."""

import json
import shutil
import subprocess
from subprocess import check_output

import pytest
from harness import BUILD, GALLOP, ROOT, load_golden_cases, serve


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    generators = "TGZ;DEB" if shutil.which("dpkg-shlibdeps") else "TGZ"
    check_output(
        ["cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generators, "-B", directory]
    )
    return directory


def install(method, packages, directory):
    if method == "cmake":
        check_output(["cmake", "--install", BUILD, "--prefix", directory])
        return directory
    if method == "tarball":
        check_output(["tar", "xf", *packages.glob("*.tar.gz"), "-C", directory])
        return next(directory.iterdir())
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("needs dpkg-dev")
    (deb,) = packages.glob("*.deb")
    depends = check_output(["dpkg-deb", "-f", deb, "Depends"], text=True)
    assert "libmicrohttpd" in depends and "cud" not in depends
    check_output(["dpkg-deb", "-x", deb, directory])
    return directory / "usr"


@pytest.mark.parametrize("method", ["cmake", "tarball", "deb"])
def test_an_installed_gallop_serves_and_benches(method, packages, tmp_path):
    prefix = install(method, packages, tmp_path)
    assert not [path for path in prefix.rglob("*") if path.is_symlink()]
    assert (prefix / "share/bash-completion/completions/gallop").is_file()
    program, case = prefix / "bin" / "gallop", load_golden_cases()[0]
    with serve("--device", "cpu", program=program) as server:
        sampling = {"temperature": 0, "max_new_tokens": case["max_new_tokens"]}
        response = server.json("/generate", {"text": case["prompt"], "sampling_params": sampling})
        assert response["output_ids"] == case["output_ids"]

    command = [program, "bench", "--device=cpu", "--repeats=1", "--output-json=r.json"]
    check_output(command, cwd=tmp_path)
    assert json.loads((tmp_path / "r.json").read_text())["runs"][1]["identical_output"] is True

    # Verify that it used the installed demo pair, not the source tree's.
    shutil.rmtree(prefix / "share" / "gallop")
    assert b"not installed" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr


@pytest.mark.parametrize(
    "words, expected",
    [
        (["be"], ["bench"]),
        (["bench", "--output-h"], ["--output-html"]),
        (["serve", "--max-model"], ["--max-model-len"]),
        (["serve", "--speculate", ""], ["auto", "chain", "tree", "off"]),
        (["bench", "--dataset", ""], []),
        (["serve", "--random-weights", ""], []),
    ],
)
def test_completion_follows_the_option_tables(words, expected):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _gallop "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", script, "bash", ROOT / "cli" / "completion.bash", GALLOP, *words]
    assert check_output(command, text=True).split() == expected
