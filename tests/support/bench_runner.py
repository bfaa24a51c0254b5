"""Runs `gallop bench` on a small workload."""

import json
import os
import subprocess

from harness import GALLOP

SMALL_WORKLOAD = [
    "--device=cpu",
    "--threads=1",
    "--repeats=1",
    "--num-prompts=4",
    "--max-new-tokens=24",
]


def create_runner(path):
    """Returns a function that runs the benchmark and returns the JSON report at `path`, if any."""

    def run(*args, status=0, env=None):
        run.result = subprocess.run(
            [GALLOP, "bench", *SMALL_WORKLOAD, "--output-json", path, *map(str, args)],
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
        )
        assert run.result.returncode == status, run.result.stderr
        return json.loads(path.read_text()) if path.exists() else None

    return run


def get_runs(report, engine):
    return [run for run in report["runs"] if run["engine"] == engine]
