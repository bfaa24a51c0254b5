"""Stages on CUDA: in the simulator with a mock NCCL, and on a GPU if one is available."""

import os
import shutil
import signal
import subprocess

import pytest
from harness import DEMO, GALLOP, GALLOP_SIM, serve
from stages import (
    generate_concurrently,
    get_child_pids,
    get_ids_and_logprobs,
    make_mixed_requests,
    open_long_stream,
    wait_for_exit,
)

PAIR = [DEMO / "target", "--draft", DEMO / "dflash"]
# The watchdog timeout is long because simulated steps are slow on a busy machine.
CUDA = [
    *PAIR,
    "--device=cuda",
    "--max-total-tokens=4096",
    "--watchdog-timeout=600",
]
SPECULATIVE = [*CUDA, "--speculate=tree", "--tree-nodes=8", "--max-batch-tokens=64"]
FOUR_GPUS = {"GALLOP_SIM_DEVICES": "4"}
ONE_GPU = {"GALLOP_SIM_MEMORY_MIB": "4096"}

requires_simulator = pytest.mark.skipif(not GALLOP_SIM.exists(), reason="needs the CUDA simulator")
requires_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def run_requests(stage_count, program, env, bodies):
    with serve(*SPECULATIVE, "--pp", stage_count, program=program, env=env) as server:
        responses = generate_concurrently(server, bodies)
        assert sum(r["meta_info"]["spec_verify_ct"] for r in responses) < sum(
            len(r["output_ids"]) - 1 for r in responses
        )
        return get_ids_and_logprobs(responses), server.read_log()


def run_simulated_requests(stage_count, env):
    return run_requests(
        stage_count, GALLOP_SIM, env, [make_mixed_requests(5, 8)[i] for i in (0, 3, 4)]
    )


@pytest.fixture(scope="module")
def baseline():
    return run_simulated_requests(1, {})[0]


@requires_simulator
@pytest.mark.parametrize("stage_count", [2, 3, 4])
def test_output_is_bit_identical_over_simulated_nccl(baseline, stage_count):
    env = ONE_GPU if stage_count == 3 else FOUR_GPUS
    actual, log = run_simulated_requests(stage_count, env)
    assert actual == baseline
    assert "by NCCL" in log
    assert ("more stages than GPUs" in log) == (env is ONE_GPU)


@requires_simulator
def test_activations_use_host_memory_without_nccl(baseline):
    actual, log = run_simulated_requests(2, {**FOUR_GPUS, "GALLOP_SIM_NO_NCCL": "1"})
    assert actual == baseline
    assert "through host memory" in log


def get_startup_error(*flags, **env):
    command = [GALLOP_SIM, "serve", "--port=0", *CUDA, *flags]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


@requires_simulator
def test_corrupted_transfer_fails_startup():
    cause = get_startup_error("--pp=2", **FOUR_GPUS, GALLOP_SIM_NCCL_DAMAGES="1")
    assert "stage 1: rows from stage 0 failed the transfer test" in cause


@requires_simulator
@pytest.mark.parametrize("call", ["CommInitRankConfig", "Send", "Recv"])
def test_nccl_error_fails_startup(call):
    cause = get_startup_error("--pp=2", **FOUR_GPUS, GALLOP_SIM_FAIL=f"nccl{call}:1")
    assert "simulated NCCL error" in cause


@requires_simulator
@pytest.mark.parametrize("call", ["Send", "Recv"])
def test_transfer_error_fails_the_request_and_stops_every_stage(call):
    env = {**FOUR_GPUS, "GALLOP_SIM_FAIL": f"nccl{call}:30"}
    with serve(*SPECULATIVE, "--pp=2", program=GALLOP_SIM, env=env) as server:
        stage_pids = get_child_pids(server.process.pid)
        with open_long_stream(server.url) as stream:
            assert b"simulated NCCL error" in stream.read()
        assert server.process.wait(30) == 1
        wait_for_exit(stage_pids)


@requires_simulator
def test_replicas_require_enough_gpus():
    assert "3 workers need 6 GPUs, and there are 4" in get_startup_error(
        "--workers=3", "--pp=2", **FOUR_GPUS
    )


@requires_simulator
def test_killed_stage_aborts_pending_nccl_calls():
    with serve(*SPECULATIVE, "--pp=3", program=GALLOP_SIM, env=FOUR_GPUS) as server:
        stage_pids = get_child_pids(server.process.pid)
        with open_long_stream(server.url, choice_count=3) as stream:
            os.kill(stage_pids[0], signal.SIGKILL)
            assert b"stage 1 was killed" in stream.read()
        assert server.process.wait(30) == 1
        wait_for_exit(stage_pids)


@requires_gpu
def test_output_is_bit_identical_over_real_nccl():
    """With too few GPUs the stages share them."""
    results = [run_requests(n, GALLOP, {}, make_mixed_requests()) for n in (1, 2, 3, 4)]
    assert all(outputs == results[0][0] and "by NCCL" in log for outputs, log in results[1:])
