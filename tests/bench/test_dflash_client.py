"""gallop as the DFlash authors' benchmarks start it and measure it."""

import re
import statistics
from argparse import Namespace

import pytest
from harness import DEMO, load_golden_cases, serve

CASES = load_golden_cases()
BLOCK_SIZE = 16
BASELINE = [
    *["--model-path", DEMO / "target", "--trust-remote-code", "--attention-backend", "fa3"],
    *["--tp-size", 1, "--dtype", "bfloat16", "--cuda-graph-max-bs", 32, "--cuda-graph-bs", 1, 2],
    *["--mamba-scheduler-strategy", "no_buffer"],
]
DFLASH = ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", DEMO / "dflash"]


def get_reference_accept_length(cases):
    """SGLang's figure, from the rounds that the authors' own implementation took."""
    return statistics.mean(
        len(case["output_ids"]) / len(case["drafts"]["dflash"]["tokens_per_round"])
        for case in cases
    )


def generate(server, text):
    options = {"temperature": 0.0, "top_p": 1.0, "top_k": 1, "max_new_tokens": 96}
    return server.json("/generate", {"text": text, "sampling_params": options})


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("width", [[], ["--speculative-num-draft-tokens", BLOCK_SIZE]])
def test_dflash_drafts_and_verifies_a_block_in_every_round(is_batched, width):
    cases = CASES * 2 if is_batched else CASES  # 64 requests: the most that run at once on a CPU
    prompts = [case["prompt"] for case in cases]
    with serve(*BASELINE, *DFLASH, *width) as server:
        replies = (
            generate(server, prompts) if is_batched else [generate(server, p) for p in prompts]
        )
        stats = server.json("/server_info")["internal_states"][0]
    assert [reply["output_ids"] for reply in replies] == [case["output_ids"] for case in cases]
    accept_length = statistics.mean(reply["meta_info"]["spec_accept_length"] for reply in replies)
    assert accept_length >= get_reference_accept_length(cases)
    assert stats["n_drafted_rounds"] == stats["n_rounds"]
    assert stats["n_proposed"] >= (BLOCK_SIZE - 1) * stats["n_rounds"]


def test_the_log_says_how_to_get_a_target_only_baseline():
    with serve(*BASELINE) as server:
        assert server.json("/server_info")["speculative_algorithm"] == "NGRAM"
        advice = re.search("target-only baseline, add (.*)", server.read_log())[1].split()
    for flags in advice, ["--speculative-algorithm", "NONE"]:
        with serve(*BASELINE, *flags) as server:
            reply = generate(server, CASES[0]["prompt"])
            info = server.json("/server_info")
            assert "baseline" not in server.read_log()
        assert "spec_verify_ct" not in reply["meta_info"] and info["speculative_algorithm"] is None
        assert info["internal_states"][0]["n_steps"] == len(CASES[0]["output_ids"])


@pytest.mark.parametrize("concurrency", [1, 8])
def test_the_published_client_reports_the_drafts_accept_length(concurrency, monkeypatch, capsys):
    benchmark = pytest.importorskip("dflash.benchmark")
    cases = [
        case
        for case in CASES
        if len(case["messages"]) == 1 and not case["tools"] and not case["enable_thinking"]
    ]
    rows = [{"turns": [case["messages"][0]["content"]]} for case in cases]
    monkeypatch.setattr(benchmark, "load_and_process_dataset", lambda name: rows)
    sampling = {"max_new_tokens": 96, "temperature": 0.0, "top_p": 1.0, "top_k": 1}
    workload = {"dataset": "demo", "num_prompts": len(rows), "concurrency": concurrency}
    with serve(*BASELINE, *DFLASH) as server:
        connection = {"backend": "openai", "base_url": server.url, "timeout_s": 60}
        benchmark.run(
            Namespace(model="demo", reasoning="off", **sampling, **workload, **connection)
        )
    summary = dict(re.findall(r"^([\w ]+): +(\S+)", capsys.readouterr().out, re.MULTILINE))
    assert int(summary["Output tokens"]) == sum(len(case["output_ids"]) for case in cases)
    assert float(summary["Accept length"]) >= get_reference_accept_length(cases)
