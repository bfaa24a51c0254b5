"""The GPU report's table of measurements and targets, as Markdown and JSON."""

import argparse
import json
import re
import shutil
import subprocess
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report_runner import Part

STREAM_COUNTS = 1, 8, 32, 128
# The H200's memory bandwidth over the H100's, which scales the memory-bound targets.
H200_BANDWIDTH_RATIO = 1.4


@dataclass
class Row:
    title: str
    unit: str
    value: float | None
    target: float | None = None

    @property
    def is_duration(self) -> bool:
        return self.unit in ("ms", "s")

    def meets_target(self) -> bool | None:
        if self.value is None or self.target is None:
            return None
        return self.value <= self.target if self.is_duration else self.value >= self.target


def get_nested(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def build_rows(
    parts: dict[str, Part], family_parts: list[str], bandwidth_ratio: float
) -> list[Row]:
    def get_result(name: str, path: str) -> Any:
        return get_nested(parts[name].result, path) if name in parts else None

    def get_measurement(name: str, path: str, array: str = "runs", **fields: Any) -> Any:
        """Reads the last entry of the part's array that has these fields and no error."""
        fields = {"engine": "gallop", "error": None} | fields
        entries = get_result(name, array) or []
        matches = [x for x in entries if all(x.get(key) == fields[key] for key in fields)]
        return get_nested(matches[-1], path) if matches else None

    def make_rate_row(title: str, name: str, target: float) -> Row:
        return Row(title, "tok/s", get_measurement(name, "tok_s"), round(target * bandwidth_ratio))

    round_ms = get_measurement("round", "round_ms.total")
    llama_ratio = get_measurement(
        "speculation", "gallop_ratio", engine="llama.cpp", mode="speculative", concurrency=1
    )
    batch_round_ms = get_measurement("round-32-streams", "round_ms.total")
    ready_s = get_measurement("speculation", "ready_s", "engines", mode="speculative")
    rows = [
        Row("Round: draft and a 64-row tree, 1k context", "ms", round_ms, 5 / bandwidth_ratio),
        Row("Speculative, one stream, over llama.cpp with DFlash", "x", llama_ratio, 2.5),
        make_rate_row("Target-only, one stream", "target-only", 240),
        make_rate_row("Target-only, 32 streams, 64 tokens in and 1,024 out", "streams-32", 5500),
        make_rate_row("Target-only, 64 streams, 64 tokens in and 1,024 out", "streams-64", 8500),
        Row("Round of 32 streams x 16 rows, 512-token context", "ms", batch_round_ms, 17),
        Row("Prefill, 4k tokens", "tok/s", get_measurement("prefill-4k", "prefill_tok_s"), 41000),
        Row("Prefill, 32k tokens", "tok/s", get_measurement("prefill-32k", "prefill_tok_s"), 26000),
        make_rate_row("Target-only, 4-bit", "four-bit", 500),
        Row("Start to ready from cached files, with the draft", "s", ready_s, 5),
        Row("Host time in the 64-row round", "ms", get_measurement("round", "round_ms.host")),
    ]
    for count in STREAM_COUNTS:
        for engine in "gallop", "llama.cpp":
            for mode in "speculative", "target-only":
                fields = {"engine": engine, "mode": mode, "concurrency": count}
                value = get_measurement("speculation", "tok_s", "runs", **fields)
                if engine == "gallop" or value is not None:
                    rows.append(Row(f"Concurrency {count}: {engine}, {mode}", "tok/s", value))
        value = get_measurement(
            "speculation", "accept_length", mode="speculative", concurrency=count
        )
        rows.append(Row(f"Concurrency {count}: gallop's accept length", "tokens", value))
    for name in family_parts:
        title = f"Target-only, one stream, at the shape of {name.removeprefix('family-')}"
        rows.append(Row(title, "tok/s", get_measurement(name, "tok_s")))
    for count in 1, 64, 512:
        value = get_result("cublas-floor", f"pass_ms.{count}")
        rows.append(Row(f"Floor: the target's matmuls in cuBLAS, {count}-row step", "ms", value))
    llama_tok_s = get_measurement("llama.cpp", "tok_s", engine="llama.cpp")
    gguf_ratio = get_measurement("llama.cpp", "gallop_ratio", engine="llama.cpp")
    return rows + [
        Row(
            "Baseline: transformers, BF16, one stream", "tok/s", get_result("transformers", "tok_s")
        ),
        Row("Baseline: llama.cpp on the --gguf file, one stream", "tok/s", llama_tok_s),
        Row("gallop on the same file, over llama.cpp", "x", gguf_ratio),
    ]


def format_quantity(value: float, unit: str) -> str:
    return f"{value:.{2 if value < 100 else 0}f} {unit}"


def format_code_block(text: str) -> str:
    return textwrap.indent(re.sub(r"[^\n -~]", "?", text), "    ")


def read_command_output(*command: Any) -> str:
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    return output.decode(errors="replace").strip()


class ReportWriter:
    def __init__(self, options: argparse.Namespace, gallop: Path, family_parts: list[str]):
        self.output_directory, self.family_parts = options.out, family_parts
        self.is_rehearsal = options.device == "cpu"
        shape = "the demo pair's shape" if self.is_rehearsal else "Qwen3-8B's shape"
        has_gpu = not self.is_rehearsal and shutil.which("nvidia-smi")
        self.header = {
            "version": read_command_output(gallop, "--version"),
            "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "device": options.device,
            "gpus": read_command_output("nvidia-smi", "-L") if has_gpu else "",
            "model": options.model or shape,
            "random_weights": not options.model,
        }
        self.is_h200 = "H200" in self.header["gpus"]

    def get_rows(self, parts: dict[str, Part]) -> list[Row]:
        return build_rows(parts, self.family_parts, H200_BANDWIDTH_RATIO if self.is_h200 else 1)

    def get_verdict(self, row: Row) -> bool | None:
        return None if self.is_rehearsal else row.meets_target()

    def format_summary(self, parts: dict[str, Part]) -> str:
        header = "\n".join(f"{key}: {value}" for key, value in self.header.items() if value)
        lines = ["# gallop GPU report", "", format_code_block(header), ""]
        if self.is_rehearsal:
            lines += ["This is a rehearsal on the CPU. Its figures say nothing of a GPU.", ""]
        if "expanded-pair" in parts:
            has_pair = parts["expanded-pair"].status == "passed"
            weights = "the expanded demo pair" if has_pair else "random weights, target-only"
            lines += [f"The speculation part uses {weights}. The rest use random weights.", ""]
        gpu = "H200" if self.is_h200 else "H100"
        lines += [f"| | Measured | Target for one {gpu} at Qwen3-8B's shape | Met |"]
        lines += ["|---|--:|--:|---|"]
        for row in self.get_rows(parts):
            value = "not measured" if row.value is None else format_quantity(row.value, row.unit)
            relation = "<=" if row.is_duration else ">="
            target = f"{relation} {format_quantity(row.target, row.unit)}" if row.target else ""
            verdict = {True: "yes", False: "no", None: "-"}[self.get_verdict(row)]
            lines.append(f"| {row.title} | {value} | {target} | {verdict} |")
        lines += ["", "| Part | Result | Seconds |", "|---|---|--:|"]
        lines += [f"| {name} | {part.status} | {part.seconds} |" for name, part in parts.items()]
        return "\n".join(lines)

    def format_markdown(self, parts: dict[str, Part]) -> str:
        sections = [self.format_summary(parts)]
        for name, part in parts.items():
            bodies = [re.sub(r"(?m)^#", "##", part.markdown).strip("\n")]
            if part.is_failure or not part.markdown:
                bodies.append(format_code_block(part.log))
            if any(bodies):
                sections += [f"## {name}", *filter(None, bodies)]
        return "\n\n".join(sections) + "\n"

    def format_json(self, parts: dict[str, Part]) -> str:
        table = [vars(row) | {"met": self.get_verdict(row)} for row in self.get_rows(parts)]
        keys = "status", "seconds", "log", "result"
        details = {name: {key: vars(part)[key] for key in keys} for name, part in parts.items()}
        return json.dumps(self.header | {"table": table, "parts": details}, indent=1) + "\n"

    def write_files(self, parts: dict[str, Part]) -> None:
        """Replaces each file atomically, so that a killed report leaves its results so far."""
        for suffix, text in ("md", self.format_markdown(parts)), ("json", self.format_json(parts)):
            temporary_path = self.output_directory / f".gpu-report.{suffix}.tmp"
            temporary_path.write_text(text, "utf-8")
            temporary_path.replace(self.output_directory / f"gpu-report.{suffix}")
