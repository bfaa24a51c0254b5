"""Pipeline stages on one host: output identical to one stage, and shutdown on any failure."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DEMO, SMOLLM2, download_model, load_golden_cases, run_failing_command, serve
from stages import (
    generate_concurrently,
    get_child_pids,
    get_ids_and_logprobs,
    make_mixed_requests,
    open_long_stream,
    read_process_status,
    wait_for_exit,
    wait_until,
)

CPU = ["--device", "cpu", "--threads", "1"]


def get_scheduler_stats(server):
    return server.json("/server_info")["internal_states"][0]


@pytest.fixture(scope="module")
def baseline():
    """One stage, no draft, no cache, one request at a time."""
    with serve(*CPU, "--speculate", "off", "--no-prefix-cache") as server:
        return get_ids_and_logprobs(
            [server.json("/generate", body) for body in make_mixed_requests()]
        )


@pytest.mark.parametrize(
    ("partition", "draft", "mode"),
    [
        ("--pp=1", "dflash", "tree"),
        ("--pp=2", "dflash", "tree"),
        ("--pp=3", "dflash", "chain"),
        ("--pp=4", "dflash", "auto"),
        ("--pp=4", "dflash2", "tree"),
        ("--pp-layers=1,3", "dflash-sliding", "tree"),
    ],
)
def test_pipeline_output_is_bit_identical_under_load(baseline, partition, draft, mode):
    model = [DEMO / "target", "--draft", DEMO / draft, "--speculate", mode]
    with serve(*model, *CPU, partition, "--speculative-algorithm", "DFLASH") as server:
        for _ in range(2):  # The second iteration hits the prefix cache.
            assert (
                get_ids_and_logprobs(generate_concurrently(server, make_mixed_requests()))
                == baseline
            )
        assert get_scheduler_stats(server)["n_accepted"] > 0
        assert get_scheduler_stats(server)["n_cached_tokens"] > 0


def test_draft_blocks_may_have_more_rows_than_a_step(baseline):
    with serve(*CPU, "--pp=2", "--speculate=chain", "--max-batch-tokens=12") as server:
        assert (
            get_ids_and_logprobs(generate_concurrently(server, make_mixed_requests())) == baseline
        )


@pytest.mark.parametrize("stage_count", [2, 3, 4])
def test_draft_receives_the_same_aux_hidden_states_across_stages(stage_count):
    """Incorrect aux hidden states would change only the acceptance length, not the output."""
    bodies = [
        {
            "input_ids": case["prompt_ids"],
            "sampling_params": {"temperature": 0, "max_new_tokens": case["max_new_tokens"]},
        }
        for case in load_golden_cases()[:8]
    ]
    verify_counts = []
    for partition in (1, stage_count):
        with serve(*CPU, "--speculate", "chain", "--pp", partition) as server:
            responses = generate_concurrently(server, bodies)
        assert [r["output_ids"] for r in responses] == [
            case["output_ids"] for case in load_golden_cases()[:8]
        ]
        verify_counts.append([r["meta_info"]["spec_verify_ct"] for r in responses])
    assert verify_counts[0] == verify_counts[1]


def test_output_is_bit_identical_after_preemption_and_cancellation(baseline):
    with serve(*CPU, "--pp", 3, "--speculate", "tree", "--max-total-tokens", 4096 + 32) as server:
        open_long_stream(server.url, choice_count=4).close()
        wait_until(lambda: not get_scheduler_stats(server)["n_running"])
        assert get_scheduler_stats(server)["n_used_tokens"] == 0
        assert (
            get_ids_and_logprobs(generate_concurrently(server, make_mixed_requests())) == baseline
        )
    bodies = make_mixed_requests()[::3] * 3
    with serve(*CPU, "--pp", 3, "--speculate", "tree", "--max-total-tokens", 192) as server:
        body = {**bodies[0], "input_ids": [body["input_ids"] for body in bodies]}
        batched = get_ids_and_logprobs(server.json("/generate", body))
        assert get_scheduler_stats(server)["n_preemptions"] > 0
        assert batched[0] == baseline[0]
        sequential = [
            server.json("/generate", {**body, "input_ids": ids}) for ids in body["input_ids"]
        ]
        assert batched == get_ids_and_logprobs(sequential)


def test_real_model_with_tied_embeddings_generates_the_same_text():
    body = {
        "text": ["The capital of France is", "def fibonacci(n):", "Once upon a time " * 40],
        "sampling_params": {"temperature": 0, "max_new_tokens": 16},
    }
    texts = []
    for stage_count in (1, 2, 3, 4):
        with serve(download_model(SMOLLM2), *CPU, "--pp", stage_count) as server:
            texts.append([response["text"] for response in server.json("/generate", body)])
    assert "Paris" in texts[0][0]
    assert texts == [texts[0]] * 4


@contextlib.contextmanager
def submit_blocked_request(server, stage_pid):
    """Stops a stage with SIGSTOP, and yields the future of a request that it blocks."""
    os.kill(stage_pid, signal.SIGSTOP)
    wait_until(lambda: read_process_status(stage_pid)["State"][0] == "T")
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(server.request, "/generate", {"input_ids": [1, 2, 3]})
        wait_until(lambda: get_scheduler_stats(server)["n_running"])
        yield response


def check_failure(server, stage_pids, cause):
    wait_until(lambda: server.request("/health")[0] == 503)
    assert server.process.wait(30) == 1
    assert f"error: {cause}" in server.read_log()
    wait_for_exit(stage_pids)


@pytest.mark.parametrize("failed_stage", [1, 2, 3])
def test_killed_stage_fails_requests_and_is_reported(failed_stage):
    with serve(*CPU, "--pp", 4) as server:
        stage_pids = get_child_pids(server.process.pid)
        with submit_blocked_request(server, stage_pids[failed_stage - 1]) as response:
            os.kill(stage_pids[failed_stage - 1], signal.SIGKILL)
            status, raw = response.result()
        cause = f"stage {failed_stage} was killed by signal 9"
        assert status >= 500 and cause in raw.decode()
        check_failure(server, stage_pids, cause)
        assert server.read_log().count(f"stops, because {cause}") == 2


def test_stage_killed_while_idle_is_detected():
    with serve(*CPU, "--pp", 2) as server:
        stage_pids = get_child_pids(server.process.pid)
        os.kill(stage_pids[0], signal.SIGKILL)
        check_failure(server, stage_pids, "stage 1 was killed")


def test_heartbeat_timeout_fails_requests_and_kills_the_stage():
    with serve(*CPU, "--pp", 3) as server:
        stage_pids = get_child_pids(server.process.pid)
        with submit_blocked_request(server, stage_pids[0]) as response:
            assert response.result()[0] >= 500
        check_failure(server, stage_pids, "stage 1 has stopped responding")


@pytest.mark.parametrize("layers", ["4", "3,1"])
def test_step_timeout_fails_the_request(layers, tmp_path):
    config = json.loads((DEMO / "target" / "config.json").read_text())
    config |= {"hidden_size": 1024, "intermediate_size": 16384}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = [tmp_path, "--random-weights", "--pp-layers", layers]
    with serve(*model, *CPU, "--watchdog-timeout", 0.01, env={"GALLOP_CPU": "portable"}) as server:
        stage_pids = get_child_pids(server.process.pid)
        status, raw = server.request("/generate", {"input_ids": [[i] * 3000 for i in range(8)]})
        assert status >= 500 and b"has hung" in raw
        check_failure(server, stage_pids, "stage 0: a step has hung")


def test_killing_stage_0_leaves_no_orphan():
    with serve(*CPU, "--pp", 4) as server:
        stage_pids = get_child_pids(server.process.pid)
        assert [read_process_status(pid)["Name"] for pid in stage_pids] == ["gallop"] * 3
        os.kill(stage_pids[1], signal.SIGSTOP)
        wait_until(lambda: read_process_status(stage_pids[1])["State"][0] == "T")
        server.process.kill()
        server.process.wait()
        wait_for_exit(stage_pids)
        assert server.read_log().count("because stage 0 has ended") == 3


def test_workers_exit_when_stage_0_stops_responding():
    with serve(*CPU, "--pp", 2) as server:
        stage_pids = get_child_pids(server.process.pid)
        os.kill(server.process.pid, signal.SIGSTOP)
        wait_for_exit(stage_pids)
        assert "stage 1 stops, because stage 0 has stopped responding" in server.read_log()
        os.kill(server.process.pid, signal.SIGCONT)
        assert server.process.wait(30) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_every_process_drains_requests(signal_number):
    with serve(*CPU, "--pp", 3) as server:
        stage_pids = get_child_pids(server.process.pid)
        with open_long_stream(server.url) as stream:
            for pid in [*stage_pids, server.process.pid]:
                os.kill(pid, signal_number)
            assert b'"finish_reason":"length"' in stream.read()
        assert server.process.wait(60) == 0
        wait_for_exit(stage_pids)


def test_terminating_one_stage_stops_the_server_cleanly():
    with serve(*CPU, "--pp", 2) as server:
        os.kill(get_child_pids(server.process.pid)[0], signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pp", "5"], "a model of 4 layers can have 4"),
        (["--pp-layers", "2,3"], "adds up to 5, and the model has 4 layers"),
        (["--pp", "3", "--pp-layers", "2,2"], "lists 2 stages, and --pp is 3"),
        (["--pp", "2", "--max-total-tokens", "1000000000"], "would fit with --max-total-tokens"),
    ],
)
def test_invalid_partition_is_rejected(flags, cause):
    assert cause in run_failing_command("serve", "--port=0", *CPU, *flags)
