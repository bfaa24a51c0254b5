"""`serve --workers`: replica start-up and shutdown, directly and behind SGLang's router."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from harness import DEMO, GALLOP_SIM, Server, load_golden_cases, run_failing_command, serve
from stages import (
    generate_concurrently,
    get_child_pids,
    open_long_stream,
    wait_for_exit,
    wait_until,
)

CPU = [DEMO / "target", "--draft", DEMO / "dflash", "--device=cpu"]


def find_free_ports(count):
    """Returns the first of `count` consecutive free ports."""
    while True:
        with contextlib.ExitStack() as sockets, contextlib.suppress(OSError, OverflowError):
            first = sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                sockets.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def wait_for_replicas(parent):
    pattern = re.compile(r"workers are ready: (.*)\n")
    wait_until(lambda: pattern.search(parent.read_log()) or parent.process.poll() is not None)
    urls = pattern.search(parent.read_log())[1].split()
    return [Server(url, parent.process, parent.log_path) for url in urls]


def get_descendant_pids(parent):
    replicas = get_child_pids(parent.process.pid)
    return replicas + [stage for replica in replicas for stage in get_child_pids(replica)]


def send_chat_request(server, case):
    body = {
        "model": str(DEMO / "target"),
        "messages": case["messages"],
        "temperature": 0,
        "max_tokens": 24,
    }
    return server.json("/v1/chat/completions", body)


def test_replicas_use_consecutive_ports_and_drain_together():
    port = find_free_ports(3)
    with serve(*CPU, "--workers=3", "--pp=2", "--port", port) as parent:
        replicas = wait_for_replicas(parent)
        assert [replica.url for replica in replicas] == [
            f"http://127.0.0.1:{port + i}" for i in range(3)
        ]
        assert all(replica.request("/health")[0] == 200 for replica in replicas)
        processes = get_descendant_pids(parent)
        assert len(processes) == 6
        with open_long_stream(replicas[2].url) as stream:
            for pid in [parent.process.pid, *processes]:  # as a terminal does
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGINT)
            assert b'"finish_reason":"length"' in stream.read()
        assert parent.process.wait(60) == 0
        wait_for_exit(processes)


def test_killing_the_parent_leaves_no_orphan():
    with serve(*CPU, "--workers=2", "--pp=2") as parent:
        wait_for_replicas(parent)
        processes = get_descendant_pids(parent)
        parent.process.kill()
        parent.process.wait()
        wait_for_exit(processes)


def test_port_in_use_stops_all_replicas():
    port = find_free_ports(2)
    with socket.create_server(("127.0.0.1", port + 1)):
        assert "worker 1 exited with status 1" in run_failing_command(
            "serve", *CPU, "--workers=2", "--port", port
        )


@pytest.mark.skipif(not GALLOP_SIM.exists(), reason="needs the CUDA simulator")
def test_replicas_share_gpu_memory():
    flags = [DEMO / "target", "--device=cuda", "--workers=3", "--workers-per-gpu=2"]
    env = {"GALLOP_SIM_DEVICES": "3"}
    with serve(*flags, "--base-gpu-id=1", program=GALLOP_SIM, env=env) as parent:
        for replica in wait_for_replicas(parent):
            stage = replica.json("/server_info")["stages"][0]
            byte_count = sum(value for key, value in stage.items() if key.endswith("_bytes"))
            assert 0.89 < byte_count / (1536 * 2**20 / 2) <= 0.9
        gpus = []
        for pid in get_child_pids(parent.process.pid):
            with open(f"/proc/{pid}/cmdline") as file:
                gpus.append(re.findall(r"--base-gpu-id=(\d+)", file.read())[-1])
        assert gpus == ["1", "1", "2"]


@contextlib.contextmanager
def start_router(replicas, log_path):
    port = find_free_ports(2)
    flags = f"""--host 127.0.0.1 --port {port} --policy cache_aware
        --prometheus-host 127.0.0.1 --prometheus-port {port + 1}
        --health-check-interval-secs 1 --health-failure-threshold 1 --cb-failure-threshold 1"""
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "--worker-urls", *(replica.url for replica in replicas)],
            stdout=log,
            stderr=log,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )
    router = Server(f"http://127.0.0.1:{port}", process, log_path)

    def is_ready():
        assert process.poll() is None, router.read_log()
        with contextlib.suppress(OSError):
            return sum(
                replica["is_healthy"] for replica in router.json("/workers")["workers"]
            ) == len(replicas)

    try:
        wait_until(is_ready)
        yield router
    finally:
        process.kill()
        process.wait()


def test_router_is_cache_aware_and_survives_a_killed_replica(tmp_path):
    pytest.importorskip("sglang_router")
    with serve(*CPU, "--workers=2") as parent:
        replicas, pids = wait_for_replicas(parent), get_child_pids(parent.process.pid)

        def get_output_token_counts():
            return [
                replica.json("/server_info")["internal_states"][0]["n_output_tokens"]
                for replica in replicas
            ]

        with start_router(replicas, tmp_path / "log") as router:
            case = load_golden_cases()[0]
            responses = [send_chat_request(router, case) for _ in range(6)]
            # One prompt is always routed to one replica.
            assert get_output_token_counts().count(0) == 1
            assert responses[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
            preferred_index = 1 - get_output_token_counts().index(0)
            sampling_params = {"max_new_tokens": 1000, "ignore_eos": True}
            bodies = [
                {"text": chr(65 + i) * 30, "sampling_params": sampling_params} for i in range(16)
            ]
            generate_concurrently(router, bodies)  # Unrelated prompts are load-balanced.
            assert 0 not in get_output_token_counts()

            os.kill(pids[preferred_index], signal.SIGKILL)
            wait_for_exit([pids[preferred_index]])
            for _ in range(3):
                assert send_chat_request(router, case)["choices"] == responses[0]["choices"]
            with open_long_stream(router.url) as stream:
                assert stream.read().rstrip().endswith(b"data: [DONE]")
        parent.process.terminate()
        assert parent.process.wait(60) == 1
        assert f"error: worker {preferred_index} was killed by signal 9" in parent.read_log()
