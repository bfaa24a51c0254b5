"""A bounded, seeded load of mixed requests and misbehaving clients against one gallop on loopback.

Every response must equal that of the request run alone without a draft, every KV page must be
freed, and resident memory must not grow. GALLOP_BUILD names the build directory.
`.ci/sanitize long` runs this under sanitizers.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import json
import os
import random
import re
import socket
import struct
import subprocess
import time
from pathlib import Path

from clients import (
    encode_post_request,
    get_address,
    get_stats,
    receive_response,
    send_request,
    wait_until_idle,
)
from harness import load_golden_cases, serve

POOL_TOKENS = 256  # Too few for the clients together, so that requests are preempted.
PREEMPTING_REQUEST = (
    "/v1/completions",
    {"prompt": "Hi", "n": 8, "seed": 1, "max_tokens": 64, "ignore_eos": True},
)
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Lima", "東京"]}}}
BAD_BODIES = [{}, {"text": 1}, {"input_ids": [1] * 999}, {"text": "a", "rid": 1}, []]
# Fields that differ between two runs of the same request, including random ids.
VARYING_FIELDS = re.compile(
    r"^(id|call_id|created|created_at|e2e_latency|spec_.*|.*cache.*|input_tokens)$"
)
# Without a cap, AddressSanitizer keeps freed memory, which would look like growth.
ENV = {"ASAN_OPTIONS": "quarantine_size_mb=8:" + os.environ.get("ASAN_OPTIONS", "")}


def make_request(rng, cases, max_tokens):
    case, token_count = rng.choice(cases), rng.randint(1, max_tokens)
    options = {"temperature": rng.choice([0, 0.8, 2]), "seed": rng.getrandbits(32)}
    options |= rng.choice(
        [{}, {"ignore_eos": True}, {"stop": [" the", "e"]}, {"n": 2}, {"repetition_penalty": 1.3}]
    )
    if rng.random() < 0.15:
        options["response_format"] = {"type": "json_schema", "schema": SCHEMA}
    kind = rng.randrange(5)
    if kind == 0:
        prompts = [case["prompt_ids"] + case["output_ids"][: rng.randrange(40)] for _ in range(2)]
        body = {"input_ids": prompts, "return_logprob": rng.random() < 0.3}
        return "/generate", {**body, "sampling_params": {**options, "max_new_tokens": token_count}}
    options["max_output_tokens" if kind == 4 else "max_tokens"] = token_count
    if kind == 1:
        return "/v1/completions", {**options, "prompt": case["prompt"]}
    first = next(m for m in case["messages"] if m["role"] == "user")
    options |= {"enable_thinking": case["enable_thinking"], "thinking_budget": rng.choice([-1, 2])}
    if kind == 2:
        options |= {"tools": case["tools"], "logprobs": rng.random() < 0.3}
        return "/v1/chat/completions", {**options, "messages": case["messages"]}
    if kind == 3:
        return "/v1/messages", {**options, "messages": [first]}
    return "/v1/responses", {**options, "input": [first]}


def strip_varying_fields(value):
    if isinstance(value, dict):
        return {k: strip_varying_fields(v) for k, v in value.items() if not VARYING_FIELDS.match(k)}
    return [strip_varying_fields(item) for item in value] if isinstance(value, list) else value


def merge_stream_events(path, raw):
    """The stream's content, independent of how it was split into events."""
    lines = [line for line in raw.split(b"\n") if line.startswith(b"data: {")]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    if path == "/generate":
        return {event["index"]: strip_varying_fields(event) for event in events}
    merged = collections.defaultdict(str)

    def add(key, value):
        if isinstance(value, dict):
            for name, item in value.items():
                add((key, value.get("index"), name), item)
        elif isinstance(value, list):
            for item in value:
                add(key, item)
        elif isinstance(value, float) or (value and key[-1] not in ("type", "index")):
            merged[key] += str(value)

    for event in events:
        compared_keys = ("choices", "delta", "error", "index", "response")
        add((), strip_varying_fields({key: event[key] for key in compared_keys if key in event}))
    return merged


def fetch_response(server, request, is_stream, rng=None):
    """With `rng`, reads slowly through a small receive buffer."""
    path, body = request
    response = receive_response(
        send_request(server, path, {**body, "stream": is_stream}, rng and 1024)
    )
    raw = b""
    while rng and len(raw) < 600 and (chunk := response.read(rng.randint(1, 300))):
        raw += chunk
        time.sleep(0.002)
    raw += response.read()
    assert response.status == 200, raw
    return merge_stream_events(path, raw) if is_stream else strip_varying_fields(json.loads(raw))


def disconnect_early(server, request, rng):
    """Closes or resets the connection: during the request, the wait or the response."""
    data = encode_post_request(request[0], {**request[1], "stream": rng.random() < 0.6})
    with socket.create_connection(get_address(server), timeout=300) as connection:
        if rng.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        disconnect_point = rng.randrange(4)
        connection.sendall(data[: rng.randrange(len(data))] if disconnect_point == 0 else data)
        if disconnect_point == 2:
            time.sleep(rng.random() * 0.02)
        if disconnect_point == 3:
            connection.recv(rng.randint(1, 300), socket.MSG_WAITALL)


def run_random_action(server, rng, requests, expected):
    index, random_value = rng.randrange(len(requests)), rng.random()
    if random_value < 0.25:
        disconnect_early(server, requests[index], rng)
        return "disconnected"
    if random_value < 0.28:
        assert server.request("/generate", rng.choice(BAD_BODIES))[0] == 400
        return "rejected"
    if random_value < 0.31:
        path = rng.choice(["/health_generate", "/metrics", "/flush_cache", "/server_info"])
        assert server.request(path)[0] == 200 or path == "/flush_cache"
        return "status"
    is_stream, is_slow = rng.random() < 0.5, random_value < 0.36
    actual = fetch_response(server, requests[index], is_stream, rng if is_slow else None)
    assert actual == expected[index][is_stream], (
        requests[index],
        actual,
        expected[index][is_stream],
    )
    return "slow" if is_slow else "completed"


@contextlib.contextmanager
def serve_with_log(*options):
    """A server whose log, with any sanitizer's report, is shown if the load fails."""
    with serve(*options, env=ENV) as server:
        try:
            yield server
        except Exception:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(3)
            print(re.sub(r"gallop: /.*\n", "", server.read_log()))
            raise


def get_resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024


def run_soak(
    request_count,
    seed=0,
    pp=1,
    distinct_request_count=100,
    max_tokens=48,
    timeout_s=float("inf"),
    client_count=12,
):
    """Returns the count of each outcome. Fails if it takes longer than `timeout_s`."""
    rng, cases = random.Random(seed), load_golden_cases()
    requests = [PREEMPTING_REQUEST] + [
        make_request(rng, cases, max_tokens) for _ in range(distinct_request_count)
    ]
    options = ["--threads", 1, "--max-total-tokens", POOL_TOKENS]
    with serve_with_log(*options, "--speculate", "off", "--no-prefix-cache") as baseline_server:
        expected = [
            [fetch_response(baseline_server, r, is_stream) for is_stream in (False, True)]
            for r in requests
        ]
    mode = ["auto", "chain", "tree"][seed % 3]
    with serve_with_log(*options, "--pp", pp, "--speculate", mode) as server:
        counts, memory, deadline = collections.Counter(), [], time.monotonic() + timeout_s
        assert fetch_response(server, PREEMPTING_REQUEST, False) == expected[0][False]

        def run_client(indices):
            for index in indices:
                assert time.monotonic() < deadline, f"only {index} requests in {timeout_s} s"
                yield run_random_action(
                    server, random.Random(f"{seed} {index}"), requests, expected
                )

        with concurrent.futures.ThreadPoolExecutor(client_count) as pool:
            for first, end in itertools.pairwise(request_count * i // 4 for i in range(5)):
                indices = iter(range(first, end))
                for outcomes in pool.map(list, [run_client(indices) for _ in range(client_count)]):
                    counts.update(outcomes)
                wait_until_idle(server)
                memory.append(round(get_resident_mib(server), 1))
        limit = server.json("/server_info")["max_seq_len"]
        whole_pool = {"input_ids": [1] * (limit - 1), "sampling_params": {"max_new_tokens": 1}}
        assert len(server.json("/generate", whole_pool)["output_ids"]) == 1
        assert wait_until_idle(server)["n_used_tokens"] == 0
        assert memory[-1] < memory[1] * 1.1 + 8, memory
        return {**counts, "preemptions": get_stats(server)["n_preemptions"], "resident_mib": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--requests", dest="request_count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="also selects the speculation mode")
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument(
        "--kinds", dest="distinct_request_count", type=int, default=100, help="distinct requests"
    )
    parser.add_argument(
        "--longest", dest="max_tokens", type=int, default=48, help="maximum tokens per response"
    )
    parser.add_argument(
        "--seconds", dest="timeout_s", type=float, default=7200, help="fail after this long"
    )
    print(run_soak(**vars(parser.parse_args())))
