"""Runs the parts of the GPU report as child processes, each under a timeout."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOG_TAIL_LINE_COUNT = 80
SHUTDOWN_GRACE_S = 5


@dataclass
class Part:
    status: str
    seconds: int = 0
    log: str = ""
    result: Any = None  # The part's JSON file. A failed benchmark can have partial results.
    markdown: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status.startswith(("failed", "not run"))


class PartFailedError(Exception):
    """Raised by a validator to fail a part whose command succeeded."""


Validator = Callable[[Part], None]


def read_optional_file(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


class PartRunner:
    """Thread-safe. Calls on_update with all finished parts whenever one finishes."""

    def __init__(
        self,
        directory: Path,
        name_pattern: re.Pattern[str],
        timeout_s: int,
        on_update: Callable[[dict[str, Part]], None],
    ):
        self.directory, self.name_pattern, self.on_update = directory, name_pattern, on_update
        self.start_time = time.monotonic()
        self.deadline = self.start_time + timeout_s
        self.parts: dict[str, Part] = {}
        self.lock = threading.Lock()

    def expire_deadline(self) -> None:
        self.deadline = time.monotonic()

    def is_selected(self, name: str) -> bool:
        return bool(self.name_pattern.search(name))

    def has_passed(self, name: str) -> bool:
        return name in self.parts and self.parts[name].status == "passed"

    def get_path(self, name: str, extension: str) -> Path:
        return self.directory / f"{name}.{extension}"

    def record_part(self, name: str, part: Part) -> None:
        with self.lock:
            self.parts[name] = part
            self.on_update(self.parts)
            elapsed_s = time.monotonic() - self.start_time
            print(f"gpu-report: {elapsed_s:3.0f} s: {name}: {part.status}", file=sys.stderr)

    def record_status(self, name: str, status: str) -> None:
        if self.is_selected(name):
            self.record_part(name, Part(status))

    def run_command(self, command: list[Any], log_path: Path, timeout_s: int) -> str:
        """Returns the part's status."""
        start_time = time.monotonic()
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        while time.monotonic() < min(start_time + timeout_s, self.deadline):
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_status = process.wait(0.2)
                return f"failed: exit status {exit_status}" if exit_status else "passed"
        status = f"failed: not done in {time.monotonic() - start_time:.0f} s"
        # On SIGINT, gallop bench writes the cases that it has measured.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_GRACE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return status

    def run_part(
        self,
        name: str,
        timeout_s: int,
        command: list[Any],
        skip_reason: str = "",
        validate: Validator | None = None,
        is_dependency: bool = False,
    ) -> None:
        """Runs command if name is selected or is_dependency, and reads NAME.json and NAME.md."""
        if not (is_dependency or self.is_selected(name)):
            return
        start_time = time.monotonic()
        if skip_reason or start_time >= self.deadline:
            status = f"skipped: {skip_reason}" if skip_reason else "not run: out of time"
            self.record_part(name, Part(status))
            return
        part = Part(self.run_command(command, self.get_path(name, "log"), timeout_s))
        part.seconds = round(time.monotonic() - start_time)
        log_lines = read_optional_file(self.get_path(name, "log")).splitlines()
        part.log = "\n".join(log_lines[-LOG_TAIL_LINE_COUNT:])
        # Drop the title, as the report has its own heading for the part.
        part.markdown = read_optional_file(self.get_path(name, "md")).partition("\n\n")[2]
        with contextlib.suppress(ValueError):  # No file, or one truncated by SIGKILL.
            part.result = json.loads(read_optional_file(self.get_path(name, "json")))
        if validate and part.status == "passed":
            try:
                validate(part)
            except PartFailedError as error:
                part.status = f"failed: {error}"
        self.record_part(name, part)
