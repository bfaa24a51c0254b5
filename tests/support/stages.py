"""Helpers for the pipeline and replica tests: a mixed workload, and process inspection."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import load_golden_cases


def make_mixed_requests(count=12, max_new_tokens=48):
    """Greedy and sampled requests; some share a prefix, and some prompts take several chunks."""
    rng = random.Random(3)
    prompts = [case["prompt_ids"] for case in load_golden_cases()]
    padding = [rng.randrange(700) for _ in range(200)]
    return [
        {
            "input_ids": padding[: (0, 70, 200)[i % 3]] + prompts[i % len(prompts)],
            "return_logprob": True,
            "top_logprobs_num": 2,
            "logprob_start_len": 0 if i % 5 == 4 else -1,
            "sampling_params": {
                "temperature": 0.8 * (i % 2),
                "sampling_seed": i,
                "max_new_tokens": max_new_tokens,
                "ignore_eos": True,
            },
        }
        for i in range(count)
    ]


def generate_concurrently(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.json("/generate", body), bodies))


def get_ids_and_logprobs(responses):
    """The server's floats round-trip exactly, so the results can be compared bit for bit."""
    keys = ["input_token_logprobs", "output_token_logprobs", "output_top_logprobs"]
    return [(r["output_ids"], [r["meta_info"][key] for key in keys]) for r in responses]


def open_long_stream(url, choice_count=1):
    """Opens a chat stream of 4000 tokens, and reads its first event."""
    body = {
        "messages": [{"role": "user", "content": "Count from 1 to 9."}],
        "max_tokens": 4000,
        "n": choice_count,
        "ignore_eos": True,
        "stream": True,
    }
    request = urllib.request.Request(
        url + "/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    response = urllib.request.urlopen(request, timeout=120)
    assert response.readline().startswith(b"data:")
    return response


def read_process_status(pid):
    """The fields of /proc/PID/status; empty if the process no longer exists."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def get_child_pids(pid):
    """Returns the children in start order."""
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_exit(pids):
    wait_until(lambda: all(read_process_status(pid).get("State", "Z")[0] == "Z" for pid in pids))
