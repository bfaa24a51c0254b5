"""Stages that mpirun starts, on hosts that are network namespaces joined by a bridge."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import DEMO, GALLOP, Server, serve
from stages import (
    generate_concurrently,
    get_ids_and_logprobs,
    make_mixed_requests,
    wait_for_exit,
    wait_until,
)

if not shutil.which("mpirun") or b"libmpi.so" not in GALLOP.read_bytes():
    pytest.skip("needs Open MPI, and a build with it", allow_module_level=True)

SUBNET = "10.77.0"
HOSTS = [f"{SUBNET}.{i + 1}" for i in range(3)]
FLAGS = ["--device=cpu", "--threads=1", "--speculate=tree"]

# Replaces ssh. Distinct host names prevent MPI from using shared memory.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts sh -c "hostname host-${{host##*.}}; $*"
"""


def get_namespace(host):
    return f"gallop-{os.getpid()}-{host}"


def run_ip(host, command):
    subprocess.run(["ip", "-n", get_namespace(host), *command.split()], check=True)


def enter_namespace(descriptor):
    assert ctypes.CDLL(None).setns(descriptor, 0) == 0


@pytest.fixture
def agent(tmp_path):
    """Creates the hosts, moves this thread to the first, and yields the ssh replacement."""
    with contextlib.ExitStack() as cleanup:
        for host in HOSTS:
            if not shutil.which("ip") or subprocess.call(
                ["ip", "netns", "add", get_namespace(host)]
            ):
                pytest.skip("needs permission to create network namespaces")
            cleanup.callback(subprocess.call, ["ip", "netns", "delete", get_namespace(host)])
            run_ip(host, "link set lo up")
        run_ip(HOSTS[0], "link add name net type bridge")
        for i, host in enumerate(HOSTS):
            if i:
                run_ip(
                    HOSTS[0],
                    f"link add port{i} type veth peer name net netns {get_namespace(host)}",
                )
                run_ip(HOSTS[0], f"link set port{i} master net up")
            run_ip(host, f"address add {host}/24 dev net")
            run_ip(host, "link set dev net up")
        original_namespace = cleanup.enter_context(open("/proc/thread-self/ns/net"))
        first_namespace = cleanup.enter_context(open(f"/run/netns/{get_namespace(HOSTS[0])}"))
        enter_namespace(first_namespace.fileno())
        cleanup.callback(enter_namespace, original_namespace.fileno())
        path = tmp_path / "agent"
        path.write_text(AGENT.format(prefix=get_namespace("")))
        path.chmod(0o755)
        yield path


def list_pids(host):
    listed = subprocess.check_output(["ip", "netns", "pids", get_namespace(host)], text=True)
    return [int(word) for word in listed.split() if int(word) != os.getpid()]


def find_rank_pid(host):
    def is_gallop(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text() == "gallop\n"

    return next(filter(is_gallop, list_pids(host)))


@contextlib.contextmanager
def run_mpi_job(agent, *ranks):
    """Runs mpirun with one rank per host; each of `ranks` is a count and its options."""
    command = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", agent]
    command += ["--mca", "btl_tcp_if_include", f"{SUBNET}.0/24", "--host", ",".join(HOSTS)]
    if b"(Open MPI) 4." not in subprocess.check_output(["mpirun", "--version"]):
        command += ["--bind-to", "none", "--with-ft", "ulfm"]
    for i, (count, *flags) in enumerate(ranks):
        command += [":"] * bool(i) + ["-n", count, GALLOP, "serve", "--port=0", *FLAGS, *flags]
    log_path = agent.with_name("log")
    with log_path.open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    server = Server("", process, log_path)
    try:
        pattern = re.compile(r"ready at (\S+)\n")
        wait_until(lambda: pattern.search(server.read_log()) or process.poll() is not None)
        if ready := pattern.search(server.read_log()):
            server.url = ready[1]
        yield server
    finally:
        print(server.read_log())
        for pid in [pid for host in HOSTS for pid in list_pids(host)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def test_three_hosts_give_bit_identical_output_and_exit_cleanly(agent):
    with serve(*FLAGS) as server:
        baseline = get_ids_and_logprobs(generate_concurrently(server, make_mixed_requests()))
    with run_mpi_job(agent, (3, "--pp=3")) as server:
        ranks = [find_rank_pid(host) for host in HOSTS]
        assert (
            get_ids_and_logprobs(generate_concurrently(server, make_mixed_requests())) == baseline
        )
        # mpirun would have bound each rank to one socket or core.
        assert all(os.sched_getaffinity(pid) == os.sched_getaffinity(0) for pid in ranks)
        os.kill(ranks[0], signal.SIGTERM)
        assert server.process.wait(60) == 0
        wait_for_exit(ranks)


@pytest.mark.parametrize(("loss", "failed_stage"), [("process", 1), ("process", 2), ("network", 2)])
def test_lost_host_fails_requests_and_is_reported(agent, loss, failed_stage):
    with run_mpi_job(agent, (3, "--pp=3")) as server, ThreadPoolExecutor(1) as pool:
        ranks = [find_rank_pid(host) for host in HOSTS]
        if loss == "network":
            run_ip(HOSTS[0], f"link set port{failed_stage} down")
        else:
            os.kill(ranks[failed_stage], signal.SIGSTOP)
        response = pool.submit(server.request, "/generate", {"input_ids": [1, 2, 3]})
        wait_until(lambda: server.json("/server_info")["internal_states"][0]["n_running"])
        if loss == "process":
            os.kill(ranks[failed_stage], signal.SIGKILL)
        status, raw = response.result()
        assert status >= 500 and f"stage {failed_stage}" in raw.decode()
        assert server.request("/health")[0] == 503
        wait_for_exit(ranks)
        if loss == "network":
            run_ip(HOSTS[0], f"link set port{failed_stage} up")
        assert server.process.wait(60) != 0


def test_killing_stage_0_stops_the_other_ranks(agent):
    with run_mpi_job(agent, (3, "--pp=3")) as server:
        ranks = [find_rank_pid(host) for host in HOSTS]
        os.kill(ranks[0], signal.SIGKILL)
        wait_for_exit(ranks)
        assert server.process.wait(60) != 0


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ([(2, "--pp=3")], "--pp 3 needs 3 MPI ranks, and there are 2"),
        ([(1, "--pp=2"), (1, "--pp=2", DEMO / "target")], "does not match stage 0"),
    ],
)
def test_mismatched_ranks_are_rejected(agent, ranks, cause):
    with run_mpi_job(agent, *ranks) as server:
        assert server.process.wait(60) != 0
        assert cause in server.read_log()
