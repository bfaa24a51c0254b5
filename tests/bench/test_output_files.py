"""Reports replace their files atomically, and never overwrite an input."""

import json
import resource
import shutil
import stat
import subprocess

import pytest
from bench_runner import SMALL_WORKLOAD
from harness import DEMO, GALLOP, run_failing_command

OPTIONS = ["--output-json", "--output-md", "--output-html"]
COMMAND = [GALLOP, "bench", *SMALL_WORKLOAD, "--speculate=off"]


def test_a_failed_write_keeps_the_old_files(tmp_path):
    paths = {option: tmp_path / option.removeprefix("--") for option in OPTIONS}
    for path in paths.values():
        path.write_text("old")
    command = [*COMMAND, *(f"{option}={path}" for option, path in paths.items())]
    limit_bytes = 1024  # enough for the server's log, and for none of the reports
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes)),
    )
    assert result.returncode == 1 and "File too large" in result.stderr
    assert "Results" in result.stdout
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        paths.values(), "old"
    )


def test_symlinks_permissions_and_pipes_are_preserved(tmp_path):
    model = shutil.copytree(DEMO / "target", tmp_path / "model")
    destination, link = model / "report.json", tmp_path / "latest.json"
    destination.write_text("old")
    destination.chmod(0o640)
    link.symlink_to(destination)
    command = [*COMMAND, model, "--output-json", link, "--output-html", "/dev/stdout"]
    assert "</html>" in subprocess.check_output(command, text=True)
    assert link.is_symlink() and json.loads(destination.read_text())["runs"]
    assert stat.S_IMODE(destination.stat().st_mode) == 0o640


@pytest.mark.parametrize("option", OPTIONS)
def test_no_input_is_overwritten(tmp_path, option):
    model = shutil.copytree(DEMO / "target", tmp_path / "model")
    draft = shutil.copytree(DEMO / "dflash", tmp_path / "draft")
    arguments = [model, "--draft", draft]
    inputs = [*model.glob("*.json"), model / "model.safetensors", draft / "config.json"]
    for name in ["dataset", "gguf", "gguf-draft", "llama-server"]:
        inputs.append(tmp_path / name)
        inputs[-1].write_text("Count to 3.\n")
        arguments += [f"--{name}", inputs[-1]]
    (tmp_path / "symbolic").symlink_to("dataset")
    (tmp_path / "hard").hardlink_to(tmp_path / "dataset")
    for path in [*inputs, tmp_path / "symbolic", tmp_path / "hard", model / ".." / "dataset"]:
        content = path.read_bytes()
        error = run_failing_command("bench", *SMALL_WORKLOAD, *arguments, option, path, status=2)
        assert f"{path} would overwrite an input" in error
        assert path.read_bytes() == content


def test_two_reports_cannot_share_a_file(tmp_path):
    outputs = ["--output-json", f"{tmp_path}/report", "--output-md", f"{tmp_path}/./report"]
    assert "two reports" in run_failing_command("bench", *SMALL_WORKLOAD, *outputs)
