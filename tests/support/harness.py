"""Shared helpers for the Python tests: paths, and a gallop server subprocess."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from environment import get_download_environment

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("GALLOP_BUILD", ROOT / "build"))
GALLOP = BUILD / "gallop"
GALLOP_SIM = BUILD / "tests" / "gallop-sim"
DEMO = ROOT / "models" / "demo"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_tool_path(name):
    """The program built from tests/tools/NAME.c."""
    return BUILD / "tests" / name


def load_golden_cases():
    return json.loads((DEMO / "golden.json").read_text())


def get_public_path(name):
    """The path of a third-party file that the project does not ship. Skips if it is missing."""
    path = ROOT.parent / "shared" / "public" / name
    if not path.exists():
        pytest.skip(f"needs {path}", allow_module_level=True)
    return path


@functools.cache
def download_model(model):
    """A Hugging Face model's directory, in the caller's cache. Skips if it cannot be downloaded."""
    code = "import sys, huggingface_hub as hub\n"
    code += "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    command = [
        sys.executable,
        "-c",
        code,
        model,
        "*.json",
        "*.jinja",
        "*.txt",
        "model*.safetensors",
    ]
    result = subprocess.run(command, env=get_download_environment(), capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"cannot download {model}: {result.stderr[-500:]}")
    return Path(result.stdout.splitlines()[-1])


def run_failing_command(*args, status=1):
    """Runs gallop, asserts that it exits with `status`, and returns the last line of stderr."""
    result = subprocess.run([GALLOP, *map(str, args)], capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result.stderr
    return result.stderr.splitlines()[-1]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def request(self, path, body=None, headers=None, timeout=600):
        """Returns (status, raw body). A non-bytes `body` is sent as JSON; None sends a GET."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            with urllib.request.urlopen(request, timeout=timeout) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def json(self, path, body=None):
        status, raw = self.request(path, body)
        assert status == 200, raw
        return json.loads(raw)


@contextlib.contextmanager
def serve(*args, program=GALLOP, env=None, timeout=300, command=("serve",)) -> Iterator[Server]:
    """Runs `gallop serve ARGS` on a free port, and checks that it then exits cleanly."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        argv = [program, *command, "--port", "0", *map(str, args)]
        process = subprocess.Popen(argv, stderr=log, env={**os.environ, **(env or {})})
        server = Server("", process, Path(log.name))
        try:
            deadline = time.monotonic() + timeout
            while not (ready := re.search(r"ready at (http://\S+)\n", server.read_log())):
                assert process.poll() is None and time.monotonic() < deadline, server.read_log()
                time.sleep(0.01)
            server.url = ready[1]
            yield server
            if process.returncode is None:
                process.terminate()
                assert process.wait(60) == 0, server.read_log()
        finally:
            process.kill()
            process.wait()
