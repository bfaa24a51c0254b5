#!/usr/bin/env python3
"""Checks and times gallop on this host's GPU, and writes gpu-report.md and gpu-report.json."""

import argparse
import json
import os
import re
import shutil
import signal
import site
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from report_output import STREAM_COUNTS, ReportWriter
from report_runner import Part, PartFailedError, PartRunner, Validator
from summarize_trace import summarize_trace

SCRIPTS = Path(__file__).resolve().parent
BUNDLE = SCRIPTS.parent
CONFIGS, PROGRAMS, DEMO = BUNDLE / "configs", BUNDLE / "bin", BUNDLE / "bin" / "demo"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
TIMED_FAMILIES = ["Qwen3-30B-A3B", "Qwen3.5-27B"]
COMPARED_FAMILIES = ["Llama-3.1-8B", "Qwen2.5-7B", "Qwen3-8B", *TIMED_FAMILIES, "Qwen3.5-35B-A3B"]
# A rehearsal divides token counts by this, and expands the demo pair to the smallest valid shape.
REHEARSAL_LENGTH_DIVISOR = 16
REHEARSAL_PAIR_SHAPE = {"hidden_size": 512, "num_hidden_layers": 6}


def find_missing_packages(*names: str) -> str:
    """Returns the reason to skip a part that needs these Python packages, or an empty string."""
    missing = [name for name in names if not find_spec(name)]
    return f"needs {' and '.join(missing)} in {sys.executable}" if missing else ""


def find_cupti_directory() -> Path | None:
    """Searches the CUDA toolkit, then the packages that torch installs."""
    directories = [TOOLKIT / "lib64", TOOLKIT / "extras" / "CUPTI" / "lib64"]
    for packages in site.getsitepackages():
        directories += Path(packages).glob("nvidia/*/lib")
    return next((path for path in directories if any(path.glob("libcupti.so.*"))), None)


def get_part_name(prefix: str, config: Path) -> str:
    return prefix + "-" + re.sub(r"[^A-Za-z0-9.-]", "_", config.name.removesuffix(".json"))


def require_one_output_hash(part: Part) -> None:
    if len({run["output_hash"] for run in part.result["runs"]}) != 1:
        raise PartFailedError("the output depends on the stages or the draft")


def require_lossless_speculation(part: Part) -> None:
    for run in part.result["runs"]:
        if run["engine"] == "gallop" and run["identical_output"] is False:
            raise PartFailedError(f"the draft changes the output at {run['concurrency']} streams")


class GpuReport:
    """Defines the parts of the report, and their order."""

    def __init__(self, options: argparse.Namespace, runner: PartRunner, families: list[Path]):
        self.options, self.runner, self.families = options, runner, families
        self.device = options.device
        self.is_rehearsal = self.device == "cpu"
        self.no_gpu = "needs a GPU" if self.is_rehearsal else ""
        self.pair_directory = runner.directory / "pair"
        self.llama_server = shutil.which("llama-server")
        if options.model:
            self.config = Path(options.model) / "config.json"
            self.target, draft = [options.model], options.draft
        else:
            self.config, draft = CONFIGS / "Qwen3-8B.json", CONFIGS / "Qwen3-8B-DFlash.json"
            if self.is_rehearsal:
                self.config, draft = DEMO / "target/config.json", DEMO / "dflash/config.json"
            self.target = [self.config, "--random-weights"]
        self.draft = ["--draft", draft] if draft else []
        self.target_only = [*self.target, "--speculate", "off"]
        self.tree = [*self.target, *self.draft, "--speculate", "tree", "--skip-baseline"]

    def get_launcher(self, *library_directories: Path) -> list[Any]:
        """Returns the prefix for the bundle's programs. torch must keep its own CUDA libraries."""
        paths = [os.environ.get("LD_LIBRARY_PATH"), TOOLKIT / "lib64", *library_directories]
        return [
            "env",
            "LD_LIBRARY_PATH=" + ":".join(str(path) for path in paths if path),
            f"GALLOP_TEST_BACKEND={self.device}",
            f"GALLOP_TEST_DEMO={DEMO}",
        ]

    def run_script(
        self, name: str, timeout_s: int, script: str, config: Path, *arguments: Any, skip: str = ""
    ) -> None:
        output = self.runner.get_path(name, "json")
        command = [sys.executable, SCRIPTS / script, config, self.device, output, *arguments]
        skip = skip or find_missing_packages("torch", "transformers")
        self.runner.run_part(name, timeout_s, command, skip)

    def run_bench(
        self,
        name: str,
        timeout_s: int,
        arguments: list[Any],
        skip: str = "",
        validate: Validator | None = None,
        launcher: list[Any] | None = None,
    ) -> None:
        command = [*(launcher or self.get_launcher()), PROGRAMS / "gallop", "bench", *arguments]
        command += ["--device", self.device, "--output-json", self.runner.get_path(name, "json")]
        command += ["--output-md", self.runner.get_path(name, "md")]
        self.runner.run_part(name, timeout_s, command, skip, validate)

    def get_workload(self, input_length: int, output_length: int, prompt_count: int) -> list[Any]:
        divisor = REHEARSAL_LENGTH_DIVISOR if self.is_rehearsal else 1
        lengths = ["--input-len", input_length // divisor]
        lengths += ["--max-new-tokens", max(output_length // divisor, 1)]
        return ["--repeats", 1, "--dataset", "random", "--num-prompts", prompt_count, *lengths]

    def generate_pair(self) -> None:
        if self.options.model or not self.runner.is_selected("speculation"):
            return
        shapes: list[Any] = [self.config, *self.draft]
        if self.is_rehearsal:
            shapes = [self.runner.get_path("pair-shape", "json")]
            config = json.loads(self.config.read_bytes()) | REHEARSAL_PAIR_SHAPE
            shapes[0].write_text(json.dumps(config))
        command = [sys.executable, SCRIPTS / "expand_pair.py", *shapes, self.pair_directory]
        command += ["--demo", DEMO] + ["--gguf"] * (not self.get_llama_pair_skip_reason())
        skip = find_missing_packages("numpy")
        self.runner.run_part("expanded-pair", 180, command, skip, is_dependency=True)

    def get_llama_pair_skip_reason(self) -> str:
        if not self.llama_server:
            return "needs llama-server on PATH"
        return find_missing_packages("numpy", "gguf")

    def check_correctness(self) -> None:
        launcher = self.get_launcher()
        gallop = [*launcher, PROGRAMS / "gallop"]
        self.runner.run_part("check", 30, [*gallop, "check", "--device", self.device])
        tests = {"kernel-tests": "kernels.backend", "goldens": "engine.golden"}
        tests["exactness"] = "engine.exactness"
        stages = ["--pp", "1,2", "--speculate", "chain", "--repeats", 1, "--num-prompts", 8]
        stages += ["--concurrencies", 4]
        configs = [CONFIGS / f"{name}.json" for name in COMPARED_FAMILIES]
        # These parts are not timed, so they share the GPU.
        with ThreadPoolExecutor(1 if self.is_rehearsal else os.cpu_count()) as executor:
            futures = [
                executor.submit(self.runner.run_part, name, 110, [*launcher, PROGRAMS / program])
                for name, program in tests.items()
            ]
            futures.append(
                executor.submit(
                    self.run_bench, "two-stages", 110, stages, "", require_one_output_hash
                )
            )
            for config in [DEMO / "target" / "config.json"] if self.is_rehearsal else configs:
                script = get_part_name("logprobs", config), 110, "compare_logprobs.py", config
                futures.append(executor.submit(self.run_script, *script, DEMO / "target", *gallop))
        for future in futures:
            future.result()
        self.check_nccl()

    def check_nccl(self) -> None:
        status = "passed"
        if self.is_rehearsal or not self.runner.has_passed("two-stages"):
            status = "skipped: needs two stages on a GPU"
        elif "through host memory" in json.dumps(self.runner.parts["two-stages"].result):
            status = "skipped: NCCL was not found, so rows went through host memory"
        self.runner.record_status("two-stages-on-nccl", status)

    def trace_kernels(self, name: str, arguments: list[Any]) -> None:
        library, cupti_directory = BUNDLE / "lib" / "kernel_trace.so", find_cupti_directory()
        skip = self.no_gpu
        if not skip and not (library.exists() and cupti_directory):
            skip = "needs CUPTI, on this host and where the bundle was built"
        trace_prefix = self.runner.get_path(name, "trace")
        launcher = self.get_launcher(*filter(None, [cupti_directory]))
        launcher += [f"CUDA_INJECTION64_PATH={library}", f"KERNEL_TRACE={trace_prefix}"]

        def add_timeline(part: Part) -> None:
            try:
                part.markdown = summarize_trace(trace_prefix)
            except ValueError as error:
                raise PartFailedError(str(error)) from None
            part.result = {"timeline": part.markdown}

        self.run_bench(name, 30, arguments, skip, add_timeline, launcher)

    def time_round(self) -> None:
        round_options = [*self.tree, "--tree-nodes", 64]
        self.run_bench("round", 40, [*round_options, *self.get_workload(1024, 256, 2)])
        self.trace_kernels("timeline-round", [*round_options, *self.get_workload(1024, 96, 1)])
        self.trace_kernels("timeline-decode", [*self.target_only, *self.get_workload(64, 96, 1)])

    def time_speculation(self) -> None:
        arguments: list[Any] = ["--concurrencies", ",".join(map(str, STREAM_COUNTS))]
        arguments += ["--repeats", 1, "--max-new-tokens", 128]
        arguments += ["--num-prompts", 2] * self.is_rehearsal
        llama_skip = self.get_llama_pair_skip_reason() or "needs the expanded pair"
        timeout_s = 90
        if self.options.model:
            arguments += [*self.target, *self.draft]
        elif self.runner.has_passed("expanded-pair"):
            target, draft = self.pair_directory / "target", self.pair_directory / "dflash"
            arguments += [target, "--draft", draft, "--dataset", "demo"]
            if not self.get_llama_pair_skip_reason():
                arguments += ["--llama-server", self.llama_server, "--gguf", f"{target}.gguf"]
                arguments += ["--gguf-draft", f"{draft}.gguf"]
                llama_skip, timeout_s = "", 180
        else:  # Acceptance on random weights has no meaning.
            arguments += [*self.target_only, "--dataset", "demo"]
        self.run_bench("speculation", timeout_s, arguments, "", require_lossless_speculation)
        if llama_skip:
            self.runner.record_status("speculation-llama.cpp", f"skipped: {llama_skip}")
        shutil.rmtree(self.pair_directory, ignore_errors=True)

    def time_targets(self) -> None:
        one_stream = [*self.target_only, *self.get_workload(64, 512, 2)]
        self.run_bench("target-only", 40, one_stream)
        self.run_script("cublas-floor", 40, "cublas_floor.py", self.config, skip=self.no_gpu)
        batch = ["--tree-nodes", 16, "--concurrencies", 32, "--batch-requests"]
        self.run_bench(
            "round-32-streams", 40, [*self.tree, *batch, *self.get_workload(448, 128, 32)]
        )
        for count in 32, 64:
            workload = [*self.get_workload(64, 1024, count), "--concurrencies", count]
            self.run_bench(f"streams-{count}", 45, [*self.target_only, *workload])
        self.run_bench("four-bit", 50, [*one_stream, "--quantize", "q4"])
        self.run_bench("prefill-4k", 30, [*self.target_only, *self.get_workload(4096, 1, 4)])
        self.run_bench("prefill-32k", 45, [*self.target_only, *self.get_workload(32768, 1, 1)])
        self.run_bench("kernels", 50, [*self.target, *self.draft, "--kernels"])
        for config in self.families:
            arguments = [config, "--random-weights", "--speculate", "off"]
            name = get_part_name("family", config)
            self.run_bench(name, 50, [*arguments, *self.get_workload(64, 256, 2)])

    def time_baselines(self) -> None:
        self.run_script("transformers", 60, "transformers_baseline.py", self.config)
        can_run = self.options.gguf and self.llama_server
        arguments = [self.options.gguf, "--speculate", "off", "--llama-server", self.llama_server]
        skip = "" if can_run else "needs --gguf, and llama-server on PATH"
        self.run_bench("llama.cpp", 70, [*arguments, *self.get_workload(64, 512, 2)], skip)

    def check_under_sanitizer(self) -> None:
        search_path = f"{os.environ.get('PATH', '')}:{TOOLKIT / 'bin'}"
        sanitizer = shutil.which("compute-sanitizer", path=search_path)
        skip = self.no_gpu or ("" if sanitizer else "needs compute-sanitizer")
        launcher = [*self.get_launcher(), sanitizer, "--error-exitcode", 9]
        commands: dict[str, list[Any]] = {
            "sanitized-check": [PROGRAMS / "gallop", "check", "--device", "cuda"],
            "sanitized-goldens": [PROGRAMS / "engine.golden"],
        }
        with ThreadPoolExecutor() as executor:
            futures = [
                executor.submit(self.runner.run_part, name, 70, launcher + command, skip)
                for name, command in commands.items()
            ]
        for future in futures:
            future.result()

    def run_all_parts(self) -> None:
        with ThreadPoolExecutor(1) as executor:
            pair_future = executor.submit(self.generate_pair)
            self.check_correctness()
            self.time_round()
            pair_future.result()
        self.time_speculation()
        self.time_targets()
        self.time_baselines()
        self.check_under_sanitizer()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-report", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path(), metavar="DIRECTORY", help="default: the current one")
    add("--only", default=".", metavar="PATTERN", help="run the matching parts, as 'check|round'")
    add("--seconds", type=int, default=525, help="total timeout (default: %(default)s)")
    add("--model", help="real weights, instead of generated ones at Qwen3-8B's shape")
    add("--draft", help="the draft for --model")
    add("--gguf", metavar="FILE", help="also time llama.cpp on FILE; needs llama-server on PATH")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at a small shape")
    family_help = "a further shape to time; repeatable, and replaces the built-in ones"
    add("--family", type=Path, action="append", default=[], metavar="CONFIG", help=family_help)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error(f"--seconds is {options.seconds}, expected at least 1")
    if options.draft and not options.model:
        parser.error("--draft needs --model")
    try:
        options.only = re.compile(options.only)
        options.out.mkdir(parents=True, exist_ok=True)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except OSError as error:
        parser.error(f"--out: {error}")
    return options


def main() -> int:
    options = parse_options()
    families = options.family
    if not families and options.device == "cuda":
        families = [CONFIGS / f"{name}.json" for name in TIMED_FAMILIES]
    family_parts = [get_part_name("family", config) for config in families]
    writer = ReportWriter(options, PROGRAMS / "gallop", family_parts)
    with tempfile.TemporaryDirectory(prefix="gpu-report-") as directory:
        runner = PartRunner(Path(directory), options.only, options.seconds, writer.write_files)
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, lambda *_: runner.expire_deadline())
        GpuReport(options, runner, families).run_all_parts()
    writer.write_files(runner.parts)
    print(writer.format_summary(runner.parts))
    return int(any(part.is_failure for part in runner.parts.values()))


if __name__ == "__main__":
    sys.exit(main())
