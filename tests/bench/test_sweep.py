"""`gallop bench` end to end, on the demo pair and against mock peers."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import mock_peer
import pytest
from bench_runner import SMALL_WORKLOAD, get_runs
from harness import DEMO, GALLOP, get_tool_path, load_golden_cases
from mock_peer import Peer

TEST_DIRECTORY = Path(__file__).parent


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("batch_options", [[], ["--batch-requests"]])
def test_counts_and_acceptance_match_the_goldens(bench, tmp_path, batch_options):
    cases = [
        case for case in load_golden_cases() if not case["tools"] and not case["enable_thinking"]
    ]
    rows = write_rows(tmp_path / "p.jsonl", [{"messages": case["messages"]} for case in cases])
    options = ["--num-prompts", len(cases), "--max-new-tokens", 96, "--speculate", "chain"]
    report = bench(
        "--dataset", rows, "--concurrencies", "1,4", "--repeats", 2, *options, *batch_options
    )

    lengths = [case["drafts"]["dflash"]["tokens_per_round"] for case in cases]
    expected = sum(sum(rounds) / len(rounds) for rounds in lengths) / len(cases)
    runs = {(run["mode"], run["concurrency"]): run for run in report["runs"]}
    assert len(runs) == 4
    for (mode, concurrency), run in runs.items():
        assert run["requests"] == len(cases) and len(run["tok_s_repeats"]) == 2
        assert run["output_tokens"] == sum(len(case["output_ids"]) for case in cases)
        assert run["prompt_tokens"] == sum(len(case["prompt_ids"]) for case in cases)
        assert 0 < run["ttft_ms"]["p50"] <= run["ttft_ms"]["p99"]
        assert len(run["memory_mib"]) == 1 and run["memory_mib"][0] > 2
        assert run["round_ms"]["verify"] > 0
        if mode == "target-only":
            assert run["accept_length"] is run["speedup"] is run["identical_output"] is None
            continue
        assert run["identical_output"] is True
        assert run["accept_length"] == pytest.approx(expected, rel=0.03)
        baseline = runs["target-only", concurrency]
        assert run["speedup"] == pytest.approx(run["tok_s"] / baseline["tok_s"], rel=1e-4)
        assert 1 >= run["accept_rate_by_position"][0] > run["accept_rate_by_position"][-1]


def test_without_arguments_the_demo_draft_is_used_in_every_round(tmp_path):
    path = tmp_path / "report.json"
    result = subprocess.run(
        [GALLOP, "bench", "--output-json", path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    target_only, speculative = json.loads(path.read_text())["runs"]
    assert speculative["accept_length"] > 5 and speculative["identical_output"] is True
    # The last round of a reply that reaches its limit needs no draft.
    assert 0.9 < speculative["drafted_fraction"] <= 1 and target_only["drafted_fraction"] is None
    assert "% rounds drafted" in result.stdout and "drafted in every round" in result.stdout


def test_a_low_drafted_fraction_is_explained(bench):
    # Replies of two tokens leave nothing to draft, whatever the timing.
    report = bench("--speculate", "auto", "--max-new-tokens", 2)
    assert report["runs"][1]["drafted_fraction"] == 0
    assert "fewer than half" in bench.result.stdout
    assert "DFLASH" not in report["engines"][1]["command"]


def test_kv_is_context_times_slots_and_the_baseline_has_no_draft(bench):
    report = bench("--concurrencies", "3,2", env={"GALLOP_API_KEY": "for-another-server"})
    target_only, speculative = (engine["stages"][0] for engine in report["engines"])
    for engine in report["engines"]:
        assert engine["kv_tokens"] == report["settings"]["context"] * 3
    assert target_only["draft_bytes"] == 0 < speculative["draft_bytes"]


def test_stages_each_get_a_memory_reading_and_give_the_same_output(bench):
    report = bench("--pp", "1,2", "--temperature", 1)
    assert [(run["pp"], len(run["memory_mib"])) for run in report["runs"]] == [(1, 1)] * 2 + [
        (2, 2)
    ] * 2
    (sampled,) = {run["output_hash"] for run in report["runs"]}
    assert bench("--speculate", "off", "--max-new-tokens", 5)["runs"][0]["output_hash"] != sampled


def test_random_prompts_have_exact_lengths(bench):
    with Peer() as peer:
        random = ["--dataset", "random", "--input-len", 77, "--peer", f"p={peer.url}"]
        report = bench(DEMO / "target" / "config.json", "--random-weights", *random)
    for run in get_runs(report, "gallop"):
        assert (run["prompt_tokens"], run["output_tokens"]) == (4 * 77, 4 * 24)
    prompts = {tuple(body["prompt"]) for body in peer.get_request_bodies()}
    assert len(prompts) == 5 and {len(prompt) for prompt in prompts} == {77}
    assert "random weights" in bench.result.stdout.splitlines()[0]


def test_each_case_warms_up_on_other_prompts_then_flushes(bench):
    with Peer() as peer:
        args = ["--peer", f"p={peer.url}/v1/", "--concurrencies", "1,2", "--skip-baseline"]
        report = bench(*args, env={"GALLOP_PEER_API_KEY": "k", "OPENAI_API_KEY": "private"})
    posts = [(path, body) for path, body in peer.calls if body or "flush" in path]
    kinds = "".join("F" if "flush" in path else "g" for path, _ in posts)
    assert kinds == "F" + "gFgggg" + "ggFgggg"
    texts = [body["messages"][0]["content"] for body in peer.get_request_bodies()]
    assert set(texts[1:5]) == set(texts[7:]) and len(set(texts)) == 7
    assert peer.authorizations == {"Bearer k"}
    body = peer.get_request_bodies()[-1]
    assert body["model"] == "mock-model" and body["temperature"] == 0
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert [run["mode"] for run in get_runs(report, "gallop")] == ["speculative"] * 2
    for run in get_runs(report, "p"):
        assert run["output_tokens"] == 48 and run["memory_mib"][0] > 2


def test_a_peer_that_cannot_flush_never_sees_a_prompt_twice(bench):
    with Peer(flush_path="/none") as peer:
        report = bench("--peer", f"p={peer.url}", "--repeats", 2, "--concurrencies", "1,2")
    texts = [body["messages"][0]["content"] for body in peer.get_request_bodies()]
    assert len(set(texts)) == len(texts) == 22
    assert any("could not be flushed" in note for note in report["notes"])


def test_engine_order_is_reversed_in_each_repeat(bench):
    with Peer() as peer:
        bench("--peer", f"p={peer.url}", "--repeats", 2)
    order = re.findall(r"gallop: (.*), concurrency 1, repeat", bench.result.stderr)
    assert order[:3] == order[:2:-1] == ["gallop target-only", "gallop speculative", "p"]


def test_concurrency_is_reached_and_never_exceeded(bench):
    barrier, running, running_counts = threading.Barrier(3, timeout=30), [], []

    def generate(handler, body):
        running.append(1)
        running_counts.append(len(running))
        barrier.wait()
        running.pop()
        handler.stream()

    with Peer(generate) as peer:
        bench("--peer", f"p={peer.url}", "--concurrencies", 3, "--num-prompts", 9)
    assert max(running_counts) == 3


def test_later_turns_include_the_reply_and_duplicate_prompts_are_reported(bench, tmp_path):
    rows = write_rows(tmp_path / "p.jsonl", [{"turns": ["Say hello in Greek.", "Again."]}])
    with Peer(lambda handler, body: handler.stream("1", token_count=0)) as peer:
        report = bench("--peer", f"p={peer.url}", "--dataset", rows, "--num-prompts", 2)
    history = [message["content"] for message in peer.get_request_bodies()[-1]["messages"]]
    assert history == ["Say hello in Greek.", "111", "Again."]
    assert {run["requests"] for run in report["runs"]} == {4}
    assert get_runs(report, "p")[0]["output_tokens"] == 12
    assert "Prompts repeat" in bench.result.stdout and "no token counts" in bench.result.stdout


def send_truncated_stream(handler):
    handler.send_body(200, b"")
    handler.send_delta({"content": "a"})


@pytest.mark.parametrize(
    "fail, cause",
    [
        (lambda handler: handler.send_body(500, {"error": {"message": "boom"}}), "HTTP 500: boom"),
        (lambda handler: handler.send_body(502, b"bad \xff gateway"), "bad \ufffd gateway"),
        (send_truncated_stream, "ended before"),
        (lambda handler: time.sleep(6), "timed out"),
    ],
)
def test_failed_request_fails_only_its_case(bench, fail, cause):
    def generate(handler, body):
        return fail(handler) if len(peer.get_request_bodies()) == 3 else handler.stream()

    with Peer(generate) as peer:
        args = ["--peer", f"p={peer.url}", "--concurrencies", "1,2", "--speculate", "off"]
        report = bench(*args, "--timeout-s", 5 if cause == "timed out" else 600, status=1)
    failed, succeeded = get_runs(report, "p")
    assert cause in failed["error"] and failed["tok_s"] is None
    assert succeeded["error"] is None and succeeded["tok_s"] > 0
    assert "FAILED" in bench.result.stdout and cause in bench.result.stdout


@pytest.fixture
def mock_llama_server(tmp_path):
    """The path of an executable that emulates llama-server."""
    path = tmp_path / "llama-server"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{mock_peer.__file__}" "$@"\n')
    path.chmod(0o755)
    return path


def test_llama_server_gets_the_threads_of_its_own_stage_count(bench, tmp_path, mock_llama_server):
    log = tmp_path / "log"
    args = ["--llama-server", mock_llama_server, "--gguf", "t.gguf", "--speculate", "off"]
    bench(*args, "--pp", "1,2", "--repeats", 2, env={"MOCK_LOG": str(log)})
    entries = map(json.loads, log.read_text().splitlines())
    starts = [entry["argv"] for entry in entries if "argv" in entry]
    assert [argv[argv.index("-t") + 1] for argv in starts] == ["1", "2", "2", "1"]


def test_a_list_of_layers_sets_the_stage_count(bench):
    (run,) = bench("--pp-layers", "3,1", "--speculate", "off")["runs"]
    assert run["pp"] == 2


def test_llama_server_gets_matching_settings_and_is_stopped(bench, tmp_path, mock_llama_server):
    log = tmp_path / "log"
    args = ["--llama-server", mock_llama_server, "--gguf", "t.gguf", "--draft-gguf", "d.gguf"]
    report = bench(*args, "--concurrencies", 3, "--ignore-eos", env={"MOCK_LOG": str(log)})
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    target_only, speculative = (entry for entry in entries if "argv" in entry)
    for start in target_only, speculative:
        line = " ".join(start["argv"])
        for part in "-m t.gguf", "-np 3", "-t 1", "-sm layer":
            assert part in line
        assert f"-c {3 * report['settings']['context']} " in line
        assert ("-md d.gguf --spec-type draft-dflash" in line) == (start is speculative)
        assert not Path(f"/proc/{start['pid']}").exists()
    assert entries.count({"path": "/slots/2?action=erase"}) == 2
    assert get_runs(report, "llama.cpp")[1]["identical_output"] is True
    assert get_runs(report, "llama.cpp")[1]["accept_length"] == 11 / 2
    vocabulary = json.loads((DEMO / "target" / "tokenizer.json").read_text())["model"]["vocab"]
    banned = dict([entry for entry in entries if "body" in entry][-1]["body"]["logit_bias"])
    assert vocabulary["Ã"] in banned and vocabulary["a"] not in banned  # the bytes C3 and 61
    assert report["engines"][2]["version"] == "b1"
    for gallop_run, peer_run in zip(
        get_runs(report, "gallop"), get_runs(report, "llama.cpp"), strict=True
    ):
        assert (peer_run["mode"], peer_run["compared_with"]) == (
            gallop_run["mode"],
            gallop_run["label"],
        )
        assert peer_run["gallop_ratio"] == pytest.approx(
            gallop_run["tok_s"] / peer_run["tok_s"], rel=1e-4
        )


def test_llama_server_that_cannot_start_fails_its_cases(bench, tmp_path):
    report = bench("--llama-server", tmp_path / "missing", "--gguf", "t.gguf", status=1)
    assert "No such file" in get_runs(report, "llama.cpp")[0]["error"]
    assert all(run["tok_s"] for run in get_runs(report, "gallop"))


def test_sigint_keeps_the_measured_cases(tmp_path):
    reached, path = threading.Event(), tmp_path / "r.json"
    with Peer(lambda handler, body: (reached.set(), time.sleep(60))) as peer:
        command = [
            GALLOP,
            "bench",
            *SMALL_WORKLOAD,
            "--peer",
            f"p={peer.url}",
            "--output-json",
            path,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert reached.wait(60)
            process.send_signal(signal.SIGINT)
            assert "interrupted" in process.communicate(timeout=30)[0]
    assert process.returncode == 1
    assert [run["engine"] for run in json.loads(path.read_text())["runs"]] == ["gallop"] * 2


def test_reports_escape_names_and_are_self_contained(bench, tmp_path):
    html, markdown = tmp_path / "r.html", tmp_path / "r.md"
    with Peer() as peer:
        url = peer.url.replace("//", "//me:secret@")
        outputs = ["--output-html", html, "--output-md", markdown]
        report = bench("--peer", f"<script>|&={url}", "--concurrencies", "1,2", *outputs)
    page, text = html.read_text(), markdown.read_text()
    assert not re.search(r"<script|src=|href=|url\(", page)
    plots = [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page, re.S)]
    assert len(plots) == 5 and "<script>|&" in "".join(plots[0].itertext())
    assert len(list(plots[0].iter("circle"))) == 6
    assert r"| \<script\>\|\& |" in text and "--concurrencies 1,2" in text
    assert "secret" not in page + text + json.dumps(report) + bench.result.stderr


@pytest.mark.parametrize(
    "args, status, cause",
    [
        ("--peer http://127.0.0.1:1", 2, "NAME=URL"),
        ("--concurrencies 2,2", 2, "twice"),
        ("--input-len 5", 2, "--dataset random"),
        ("--llama-server x", 2, "--gguf"),
        ("--kernels --pp-layers 2,2", 2, "stages"),
        ("--dataset gsm9k", 1, "gsm9k"),
        ("--output-md no/such/directory.md", 1, "no/such/directory.md"),
        ("--max-seq-len 30", 1, "--max-seq-len"),
        ("--page-size 17", 1, "--page-size"),
    ],
)
def test_invalid_arguments_are_rejected_before_measuring(bench, args, status, cause):
    assert bench(*args.split(), status=status) is None
    assert cause in bench.result.stderr and not bench.result.stdout


def test_kernels_count_each_operations_work(bench):
    report = bench("--kernels", "--input-len", 100)
    timings = {(entry["op"], entry["rows"]): entry for entry in report["kernels"]}
    weights = 4 * 3 * 128 * 256  # layers; gate, up and down
    for rows in 1, 16, 64, 512:
        mlp = timings["gated_mlp", rows]
        assert (mlp["calls"], mlp["bytes"], mlp["flops"]) == (4, 2 * weights, 2 * rows * weights)
    per_token = timings["attention", 1]["bytes"] / 101
    assert per_token >= 4 * 2 * 2 * 64 * 2  # layers, K and V, heads, head size, 16 bits
    assert timings["attention", 16]["bytes"] == 116 * per_token
    assert timings["draft_gated_mlp", 64]["flops"] == 2 * 16 * weights / 2
    expected_ops = {"copy_kv", "sample", "aux_projection", "verify_tree"}
    expected_ops |= {"draft_context_kv", "build_draft_tree"}
    assert expected_ops < {op for op, _ in timings}


def test_kernels_use_the_requested_thread_count():
    command = [GALLOP, "bench", "--kernels", "--device=cpu", "--threads=3", "--input-len=16"]
    max_thread_count = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            max_thread_count = max(max_thread_count, len(os.listdir(f"/proc/{process.pid}/task")))
            time.sleep(0.005)
    assert process.returncode == 0 and max_thread_count >= 3


@pytest.mark.parametrize("nvml_env", [{}, {"HIDE_PROCESSES": "1"}])
def test_vram_reading_is_stable_and_excludes_other_processes(tmp_path, nvml_env):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, TEST_DIRECTORY / "fake_nvml.c"], check=True
    )
    env = {"LD_LIBRARY_PATH": str(tmp_path), **nvml_env}
    assert subprocess.check_output([get_tool_path("read_vram")], env=env).split() == [
        b"3000",
        b"2000",
    ]
