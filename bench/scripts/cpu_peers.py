"""Compares gallop on the CPU with llama.cpp and ik_llama.cpp, on the same GGUF files.

Each case runs for --repeats rounds, and each round runs every engine once, because a shared
machine's speed drifts. Every figure is "median (minimum-maximum)" over the rounds. Ratios and the
bandwidth fraction are computed per round. The output is Markdown.

The peers' single-stream cases use their own llama-bench, and ik_llama.cpp repacks its weights. The
first round tries each --flash-attention setting; later rounds use the faster one. All of gallop's
cases, and every engine's 8 streams and start-up time, are measured through HTTP.
"""

import argparse
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

IK = "ik_llama.cpp"
STREAM_COUNT, STREAM_PROMPT_LENGTH, DECODE_TOKEN_COUNT = 8, 16, 64
DEFAULT_CASES = "decode:0,decode:2048,prefill:16,prefill:512,streams"
PROMPT_TOKENS = range(100, 300)
LOGIT_BIAS = {"65": 100}  # Forces a letter: peers fail on random weights' invalid UTF-8.
TIMES = "\N{MULTIPLICATION SIGN}"
HTTP = build_opener(ProxyHandler({}))


@dataclass(frozen=True)
class BenchmarkCase:
    kind: str  # decode, prefill or streams
    token_count: int  # context length for decode, prompt length for prefill

    def __str__(self) -> str:
        names = {"decode": "decode at depth {}", "prefill": "prefill {}", "streams": "8 streams"}
        return names[self.kind].format(self.token_count)

    @property
    def runs_per_round(self) -> int:
        return 3 if self.kind == "prefill" and self.token_count <= 64 else 1


@dataclass(frozen=True)
class MedianRange:
    median: float
    minimum: float
    maximum: float

    def format(self, decimals: int, unit: str = "") -> str:
        spec = f".{decimals}f"
        return f"{self.median:{spec}}{unit} ({self.minimum:{spec}}-{self.maximum:{spec}})"


def summarize_rounds(
    values: Sequence[float], divisors: Sequence[float] | None = None
) -> MedianRange:
    """Summarizes one value per round, each divided by the same round's divisor if given."""
    if divisors is not None:
        values = [value / divisor for value, divisor in zip(values, divisors, strict=True)]
    return MedianRange(statistics.median(values), min(values), max(values))


@dataclass
class Server:
    url: str
    first_reply_s: float = 0  # from process start
    peak_bytes: int = 0  # peak RSS at the first reply

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        return HTTP.open(Request(self.url + path, data, {"Content-Type": "application/json"}))

    def complete(self, prompt: list[int], max_tokens: int) -> float:
        """Returns the latency in seconds."""
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logit_bias": LOGIT_BIAS,
        }
        start = time.perf_counter()
        usage = json.load(self.open("/v1/completions", body))["usage"]
        output_token_count = usage["completion_tokens"]
        if output_token_count != max_tokens:
            raise SystemExit(
                f"{self.url} generated {output_token_count} tokens, expected {max_tokens}"
            )
        return time.perf_counter() - start

    def measure_rate(self, case: BenchmarkCase) -> float:
        if case.kind == "decode":  # After the first request, the prompt is in the prefix cache.
            prompt = create_prompt(case.token_count + 1)
            first_token_s = min(self.complete(prompt, 1) for _ in range(4))
            total_s = self.complete(prompt, 1 + DECODE_TOKEN_COUNT)
            return DECODE_TOKEN_COUNT / (total_s - first_token_s)
        if case.kind == "prefill":
            return statistics.median(
                self.measure_prefill_rate(case.token_count) for _ in range(case.runs_per_round)
            )
        return self.measure_streams_rate()

    def measure_prefill_rate(self, token_count: int) -> float:
        self.open("/flush_cache").close()  # Then KV memory is reused, as in llama-bench.
        return token_count / self.complete(create_prompt(token_count), 1)

    def measure_streams_rate(self) -> float:
        prompts = [create_prompt(STREAM_PROMPT_LENGTH) for _ in range(STREAM_COUNT)]
        start = time.perf_counter()
        with ThreadPoolExecutor(STREAM_COUNT) as pool:
            list(pool.map(self.complete, prompts, [DECODE_TOKEN_COUNT] * STREAM_COUNT))
        return STREAM_COUNT * DECODE_TOKEN_COUNT / (time.perf_counter() - start)


def create_prompt(token_count: int) -> list[int]:
    return random.choices(PROMPT_TOKENS, k=token_count)


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """Starts a server, and records the time and peak RSS at its first reply."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command + address, stdout=log, stderr=log)
        server = Server(f"http://127.0.0.1:{port}")
        try:
            while not is_healthy(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} failed:\n{log.read().decode()[-2000:]}")
                time.sleep(0.005)
            server.complete(create_prompt(STREAM_PROMPT_LENGTH), 1)
            server.first_reply_s = time.perf_counter() - start
            status = Path(f"/proc/{process.pid}/status").read_text()
            server.peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            yield server
        except HTTPError as error:
            raise SystemExit(f"{command[0]}: {error}: {error.read().decode()}") from error
        finally:
            process.kill()
            process.wait()


def is_healthy(server: Server) -> bool:
    try:
        server.open("/health").close()
    except OSError:
        return False
    return True


def get_server_command(name: str, gguf: Path, args: argparse.Namespace) -> list[str]:
    if name == "gallop":
        command = [args.gallop, "serve", str(gguf), "--device", "cpu"]
        # The n-gram proposer would predict the repetitive output.
        return [*command, "--threads", str(args.threads), "--speculate", "off"]
    command = [str(args.peers[name] / "llama-server"), "-m", str(gguf), "-t", str(args.threads)]
    return [*command, "-np", str(STREAM_COUNT), "-c", "2048"] + ["-rtr"] * (name == IK)


def run_llama_bench(
    name: str, gguf: Path, case: BenchmarkCase, flash_attention: str, args: argparse.Namespace
) -> dict[str, float]:
    """Returns tokens per second for each comma-separated setting in `flash_attention`."""
    is_ik = name == IK
    if case.kind == "prefill":
        test = ["-p", str(case.token_count), "-n", "0"]
    elif is_ik and case.token_count:
        test = ["-p", "0", "-n", "0", "-gp", f"{case.token_count},{DECODE_TOKEN_COUNT}"]
    else:
        test = ["-p", "0", "-n", str(DECODE_TOKEN_COUNT)]
        test += [] if is_ik else ["-d", str(case.token_count)]
    test += ["-r", str(case.runs_per_round), "-fa", flash_attention, "-o", "json"]
    if case.kind == "prefill" and case.token_count > 2048:  # Warming up would run it twice.
        test += ["-w", "0"] if is_ik else ["--no-warmup"]
    command = [str(args.peers[name] / "llama-bench"), "-m", str(gguf), "-t", str(args.threads)]
    command += test + ["-rtr", "1"] * is_ik
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    runs = json.loads(output[output.index("[\n") :])
    rates = [statistics.median(run["samples_ts"]) for run in runs]
    return dict(zip(flash_attention.split(","), rates, strict=True))


def measure_bandwidth(args: argparse.Namespace) -> float:
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        command = [args.gallop, "bench", "--device", "cpu", "--threads", str(args.threads)]
        command += ["--num-prompts", "1", "--max-new-tokens", "2", "--repeats", "1"]
        command += ["--concurrencies", "1", "--output-json", report.name]
        subprocess.run(command, capture_output=True, check=True)
        machine = json.loads(Path(report.name).read_text())["machine"]
        return 1e9 * float(machine["read_bandwidth_gb_s"])


@dataclass
class CaseSamples:
    """Each list has one item per round. The dictionaries are keyed by engine name."""

    rates: dict[str, list[float]] = field(default_factory=dict)  # tokens per second
    servers: dict[str, list[Server]] = field(default_factory=dict)  # of engines run through HTTP
    bandwidths: list[float] = field(default_factory=list)  # bytes per second; decode only


def measure_case(gguf: Path, case: BenchmarkCase, args: argparse.Namespace) -> CaseSamples:
    samples = CaseSamples()
    flash_attention = dict.fromkeys(args.peers, args.flash_attention)
    for _ in range(args.repeats):
        if case.kind == "decode":
            samples.bandwidths.append(measure_bandwidth(args))
        for name in ["gallop", *args.peers]:
            if name == "gallop" or case.kind == "streams":
                with serve(get_server_command(name, gguf, args)) as server:
                    rate = server.measure_rate(case)
                samples.servers.setdefault(name, []).append(server)
            else:
                rates = run_llama_bench(name, gguf, case, flash_attention[name], args)
                flash_attention[name], rate = max(rates.items(), key=lambda item: item[1])
            samples.rates.setdefault(name, []).append(rate)
    return samples


def measure_startups(gguf: Path, args: argparse.Namespace) -> dict[str, list[Server]]:
    servers: dict[str, list[Server]] = {}
    for name in ["gallop", *args.peers] * args.repeats:
        with serve(get_server_command(name, gguf, args)) as server:
            servers.setdefault(name, []).append(server)
    return servers


def print_row(*columns: str) -> None:
    print("| " + " | ".join(columns) + " |", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_startups(gguf: Path, servers: dict[str, list[Server]]) -> None:
    print_header("Engine", "First reply, s", f"Peak RSS, MiB (file: {gguf.stat().st_size >> 20})")
    for name, rounds in servers.items():
        seconds = summarize_rounds([server.first_reply_s for server in rounds])
        mib = summarize_rounds([server.peak_bytes / 2**20 for server in rounds])
        print_row(name, seconds.format(2), mib.format(0))


def compare_engines(gguf: Path, args: argparse.Namespace) -> dict[str, list[tuple[float, str]]]:
    """Prints the tables for `gguf`. Returns each peer's (median ratio, case label) pairs."""
    # This also loads the file into the page cache.
    with serve(get_server_command("gallop", gguf, args)) as server:
        sizes = json.load(server.open("/server_info"))
    print(f"\n**{gguf.name}**, {args.threads} threads, {args.repeats} rounds")
    peer_columns = [f"Ratio to {name}" for name in args.peers]
    print_header("Case", "gallop, tokens/s", *peer_columns, "Of read bandwidth")
    ratios: dict[str, list[tuple[float, str]]] = {name: [] for name in args.peers}
    servers = None
    for case in args.cells:
        samples = measure_case(gguf, case, args)
        rates = samples.rates["gallop"]
        columns = [str(case), summarize_rounds(rates).format(1)]
        for name in args.peers:
            ratio = summarize_rounds(rates, samples.rates[name])
            ratios[name].append((ratio.median, f"{gguf.name}, {case}"))
            columns.append(ratio.format(2, TIMES))
        bandwidth_column = ""
        if samples.bandwidths:
            key_count = case.token_count + DECODE_TOKEN_COUNT / 2
            step_bytes = sizes["step_weight_bytes"] + key_count * sizes["kv_bytes_per_token"]
            percent = summarize_rounds([100 * r * step_bytes for r in rates], samples.bandwidths)
            gb_per_s = summarize_rounds([bandwidth / 1e9 for bandwidth in samples.bandwidths])
            bandwidth_column = f"{percent.format(0, '%')} of {gb_per_s.format(0, ' GB/s')}"
        print_row(*columns, bandwidth_column)
        if case.kind == "streams":  # It has started every engine's server once per round.
            servers = samples.servers
    print_startups(gguf, servers or measure_startups(gguf, args))
    return ratios


def parse_cases(text: str) -> list[BenchmarkCase]:
    if not re.fullmatch(r"((decode:\d+|prefill:\d+|streams)(,|$))+", text):
        raise argparse.ArgumentTypeError(f"expected a list like {DEFAULT_CASES}")
    return [BenchmarkCase(kind, int(n or 0)) for kind, n in re.findall(r"([a-z]+):?(\d*)", text)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--gallop", default="build/gallop", help="path of the gallop executable")
    parser.add_argument(
        "--llama-cpp", type=Path, help="directory with llama-bench and llama-server"
    )
    parser.add_argument("--ik", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3, help="rounds per case")
    parser.add_argument("--cells", type=parse_cases, default=DEFAULT_CASES)
    parser.add_argument("--flash-attention", default="0,1", choices=["0", "1", "0,1"])
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error(f"--repeats is {args.repeats}, expected at least 1")
    directories = {"llama.cpp": args.llama_cpp, IK: args.ik}
    args.peers = {name: directory for name, directory in directories.items() if directory}
    ratios_by_file = [compare_engines(gguf, args) for gguf in args.gguf]
    if args.peers:
        print_header("Against", "Geometric mean of the median ratios", "Worst case")
    for name in args.peers:
        ratios = [pair for file_ratios in ratios_by_file for pair in file_ratios[name]]
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        worst_ratio, worst_label = min(ratios)
        print_row(name, f"{mean:.2f}{TIMES}", f"{worst_ratio:.2f}{TIMES} ({worst_label})")


if __name__ == "__main__":
    main()
