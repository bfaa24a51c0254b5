"""Prometheus metrics and the request log."""

import re
import shutil
import subprocess

import pytest
from clients import find_golden_case, make_chat_options, wait_until
from harness import serve

HELLO = find_golden_case("Say hello in Russian")
NAME = 'a "model"\\'


@pytest.fixture(scope="module")
def exercised_server():
    """A server that has answered three requests."""
    with serve("--served-model-name", NAME, "--speculate", "chain") as server:
        for _ in range(3):
            server.json(
                "/v1/chat/completions", {"messages": HELLO["messages"], **make_chat_options(HELLO)}
            )
        wait_until(lambda: b'finished_reason="stop"} 3' in server.request("/metrics")[1])
        yield server


def test_metrics_count_served_requests(exercised_server):
    label = re.escape(r'{model_name="a \"model\"\\"}')
    values = dict(
        re.findall(rf"^(\S+){label} (\S+)$", exercised_server.request("/metrics")[1].decode(), re.M)
    )
    for prefix in "sglang:", "vllm:":
        assert int(values[prefix + "prompt_tokens_total"]) == 3 * len(HELLO["prompt_ids"])
        assert int(values[prefix + "generation_tokens_total"]) == 3 * len(HELLO["output_ids"])
        assert values[prefix + "time_to_first_token_seconds_count"] == "3"
    assert values["sglang:num_running_reqs"] == values["vllm:kv_cache_usage_perc"] == "0"
    assert float(values["sglang:spec_accept_length"]) > 2


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_the_metrics(exercised_server):
    """Its only warning is the colon in each name, which the dashboards depend on."""
    text = exercised_server.request("/metrics")[1].decode()
    command = ["promtool", "check", "metrics"]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode in (0, 3), result.stderr
    assert all("should not contain ':'" in line for line in result.stderr.splitlines())
    subprocess.run(command, input=text.replace(":", "_"), text=True, check=True)


def test_log_has_one_line_per_request_and_no_request_text(exercised_server):
    lines = [
        line
        for line in exercised_server.read_log().splitlines()
        if "/v1/chat/completions 200" in line
    ]
    assert len(lines) == 3
    assert f"output={len(HELLO['output_ids'])} " in lines[0]
    assert (
        "Russian" not in exercised_server.read_log() and "Привет" not in exercised_server.read_log()
    )
