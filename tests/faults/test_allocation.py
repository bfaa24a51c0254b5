"""A failed host allocation is recovered from, or causes an out-of-memory error.

Each run fails one site. GALLOP_SITES=N samples N sites per caller of the allocator instead
of 2, and adds `gallop bench`, which takes one second per run.
"""

import collections
import contextlib
import http.client
import json
import os
import random
import re
import shutil
import subprocess
import time

import pytest
from checkpoints import DEMO_CONFIG, read_safetensors, write_demo_gguf
from clients import find_golden_case, make_chat_options
from harness import BUILD, DEMO, GALLOP, Server, load_golden_cases
from mock_hub import MockHub
from soak import SCHEMA, strip_varying_fields

# glibc reports a thread that it cannot allocate as EAGAIN.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|allocate (heap )?memory|allocation failure|thread.*temporarily unavailable",
    re.IGNORECASE,
)
SITES_PER_CALLER = int(os.environ.get("GALLOP_SITES", 2))
SMALL_OPTIONS = [
    "--device=cpu",
    "--threads=1",
    "--max-total-tokens=1024",
    "--max-running-requests=4",
]
HELLO = find_golden_case("Say hello in Russian")
WITH_TOOLS = next(c for c in load_golden_cases() if c["tools"])
GREEDY = {"temperature": 0, "max_tokens": 8}
REQUESTS = [
    (
        "/v1/chat/completions",
        {**make_chat_options(WITH_TOOLS), **{k: WITH_TOOLS[k] for k in ("messages", "tools")}},
    ),
    (
        "/v1/completions",
        {**GREEDY, "prompt": HELLO["prompt"], "logprobs": 2, "json_schema": SCHEMA},
    ),
    ("/v1/messages", {**GREEDY, "messages": HELLO["messages"], "system": "Be brief."}),
    ("/v1/responses", {"temperature": 0, "max_output_tokens": 8, "input": HELLO["messages"]}),
    (
        "/generate",
        {"text": "a b", "stream": True, "sampling_params": {"temperature": 0, "max_new_tokens": 1}},
    ),
    ("/tokenize", {"messages": HELLO["messages"]}),
]


class CommandError(Exception):
    """gallop returned no result. The argument is its error output."""


def send_request(server, path, body):
    request = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    with contextlib.closing(request):
        request.request("POST", path, json.dumps(body), {"x-api-key": "secret"})
        response = request.getresponse()
        raw = response.read()
    if response.status != 200 or b'"error":{' in raw:
        raise CommandError(raw.decode())
    text = raw.removeprefix(b"data: ").split(b"\n")[0]
    return response.headers["Content-Type"], strip_varying_fields(json.loads(text))


def make_serve_scenario(*options):
    def run(env, directory, results):
        log_path = directory / "stderr"
        with log_path.open("w") as log:
            command = [GALLOP, "serve", "--port=0", *SMALL_OPTIONS, *options]
            process = subprocess.Popen(command, stderr=log, env=os.environ | env)
        server, error_text = Server("", process, log_path), ""
        try:
            deadline = time.monotonic() + 60
            while not (ready := re.search(r"ready at (\S+)\n", server.read_log())):
                assert time.monotonic() < deadline, "start-up timed out"
                if process.poll() is not None:
                    raise CommandError("")
                time.sleep(0.002)
            server.url = ready[1]
            results.extend(send_request(server, *request) for request in REQUESTS)
        except (CommandError, ConnectionError, http.client.IncompleteRead) as error:
            error_text = f"{error}\n"
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
        assert process.returncode in (0, 1), server.read_log()
        if error_text or process.returncode:
            raise CommandError(error_text + server.read_log())

    return run


def run_gallop(env, *args, **options):
    result = subprocess.run(
        [GALLOP, *args], env=os.environ | env, capture_output=True, text=True, timeout=60, **options
    )
    assert result.returncode in (0, 1), result.stderr
    if result.returncode:
        raise CommandError(result.stderr)
    return result.stdout


def run_chat(env, directory, results):
    lines = "Say hello in French.\nSay hello in Russian.\n"
    results.append(run_gallop(env, "chat", *SMALL_OPTIONS, "--temperature=0", input=lines))


def run_download(env, directory, results):
    shutil.rmtree(directory / "home", ignore_errors=True)
    with contextlib.closing(MockHub(directory / "home")) as hub:
        hub.publish("owner/model", {p.name: p.read_bytes() for p in (DEMO / "target").iterdir()})
        command = ["chat", "owner/model", *SMALL_OPTIONS, "--temperature=0"]
        results.append(
            run_gallop(env | hub.get_client_variables(), *command, input="Say hello in French.\n")
        )


def run_gguf(env, directory, results):
    path = directory / "demo.gguf"
    if not path.exists():
        tensors = read_safetensors(DEMO / "target" / "model.safetensors")
        write_demo_gguf(path, "qwen3", DEMO_CONFIG, tensors, "Q8_0")
    command = ["chat", path, *SMALL_OPTIONS, "--temperature=0"]
    results.append(run_gallop(env, *command, input="Say hello in French.\n"))


def run_bench(env, directory, results):
    sizes = ["--concurrencies=1", "--repeats=1", "--num-prompts=1", "--max-new-tokens=4"]
    report = directory / "report.json"
    run_gallop(env, "bench", "--device=cpu", "--threads=1", *sizes, f"--output-json={report}")
    for run in json.loads(report.read_text())["runs"]:
        if run.get("error"):
            raise CommandError(run["error"])
        results.append([run[k] for k in ("prompt_tokens", "output_tokens", "identical_output")])


def run_plan(env, directory, results):
    results.append(run_gallop(env, "plan", "--device-memory=24GiB", "--pp=2"))


SCENARIOS = {
    "serve": make_serve_scenario("--api-key=secret"),
    "stages": make_serve_scenario("--pp=2"),
    "chat": run_chat,
    "gguf": run_gguf,
    "download": run_download,
    "plan": run_plan,
}
if "GALLOP_SITES" in os.environ:
    SCENARIOS["bench"] = run_bench


def sample_sites(lines):
    """Most sites share a few callers, so this samples per caller."""
    by_caller, rng = collections.defaultdict(set), random.Random(0)
    for site, caller in map(str.split, lines):
        by_caller[caller].add(site)
    for _, sites in sorted(by_caller.items()):
        yield from rng.sample(sorted(sites), min(len(sites), SITES_PER_CALLER))


@pytest.mark.parametrize("name", SCENARIOS)
def test_allocation_failure_is_reported_or_does_not_change_the_output(name, tmp_path):
    run, log, expected = SCENARIOS[name], tmp_path / "sites", []
    env = {"LD_PRELOAD": str(BUILD / "tests/libfailing_allocator.so"), "ALLOCATION_LOG": str(log)}
    run(env, tmp_path, expected)
    counts, violations = collections.Counter(), []
    for site in list(sample_sites(log.read_text().splitlines())):
        log.write_text("")
        results = []
        try:
            run(env | {"ALLOCATION_FAILS": site}, tmp_path, results)
            counts["recovered" if log.read_text() else "not reached"] += 1
        except CommandError as failure:
            counts["reported"] += 1
            if not OUT_OF_MEMORY_PATTERN.search(str(failure)):
                violations.append((site, str(failure)[-300:]))
        except (AssertionError, subprocess.TimeoutExpired, TimeoutError) as crash:
            violations.append((site, str(crash)[-300:]))
        if results != expected[: len(results)]:
            violations.append((site, "output differs"))
    print(name, dict(counts))
    assert not violations, "\n".join(map(str, violations))
    assert counts["reported"] > counts["not reached"]
