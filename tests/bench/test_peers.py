"""`gallop bench --peer`: each peer's speculation mode and API key."""

import contextlib

import pytest
from bench_runner import get_runs
from harness import DEMO, serve
from mock_peer import Peer

VLLM_METRICS = b'# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{engine="0"} 0\n'
VLLM_DRAFTS = b'vllm:spec_decode_num_drafts_total{engine="0"} 0.0\n'
STATUS_ROUTES = {
    "sglang-dflash": ({"/server_info": {"speculative_algorithm": "DFLASH"}}, "speculative"),
    "sglang": ({"/server_info": {"speculative_algorithm": None}}, "target-only"),
    "old-sglang": ({"/get_server_info": {"speculative_algorithm": "EAGLE"}}, "speculative"),
    "vllm-dflash": ({"/metrics": VLLM_METRICS + VLLM_DRAFTS}, "speculative"),
    "vllm": ({"/metrics": VLLM_METRICS, "/server_info": {"vllm_config": ""}}, "target-only"),
    "llama-dflash": ({"/slots": [{"id": 0, "speculative": True}]}, "speculative"),
    "llama": ({"/slots": [{"id": 0, "speculative": False}]}, "target-only"),
}


def assert_paired(report, name, mode):
    (run,) = get_runs(report, name)
    (gallop_run,) = (other for other in get_runs(report, "gallop") if other["mode"] == mode)
    assert (run["mode"], run["compared_with"]) == (mode, gallop_run["label"]), name
    assert run["gallop_ratio"] == pytest.approx(gallop_run["tok_s"] / run["tok_s"], rel=1e-4)
    assert "second_comparison" not in run


def test_the_mode_is_read_from_each_engines_status_routes(bench):
    with contextlib.ExitStack() as stack:
        urls = {
            name: stack.enter_context(Peer(files=files)).url
            for name, (files, _) in STATUS_ROUTES.items()
        }
        report = bench(*(f"--peer={name}={url}" for name, url in urls.items()))
    for name, (_, mode) in STATUS_ROUTES.items():
        assert_paired(report, name, mode)


def test_the_mode_of_another_gallop_is_read(bench):
    with serve(DEMO / "target", "--threads=1") as ngram, serve("--speculate=off") as target_only:
        report = bench("--peer", f"ngram={ngram.url}", "--peer", f"off={target_only.url}")
    assert_paired(report, "ngram", "speculative")
    assert_paired(report, "off", "target-only")


def test_a_mode_can_be_stated_and_replies_that_report_drafts_correct_it(bench):
    drafting = Peer(lambda handler, body: handler.stream(timings={"draft_n": 30}))
    with Peer() as silent, drafting:
        urls = {"a": silent.url, "b": silent.url, "c": drafting.url, "d": drafting.url}
        modes = ["a=speculative", "b=target-only", "d=target-only"]
        report = bench(
            *(f"--peer={name}={url}" for name, url in urls.items()),
            *(f"--peer-mode={mode}" for mode in modes),
        )
    for name in urls:
        assert_paired(report, name, "target-only" if name == "b" else "speculative")
    assert [note[0] for note in report["notes"] if "was stated" in note] == ["d"]


def test_an_unknown_mode_gets_both_ratios(bench):
    with Peer() as peer:
        report = bench("--peer", f"p={peer.url}")
    (run,) = get_runs(report, "p")
    assert run["mode"] == "unknown" and "--peer-mode" in bench.result.stdout
    rows = [line.split() for line in bench.result.stdout.splitlines()]
    comparisons = run, run["second_comparison"]
    for gallop_run, comparison in zip(get_runs(report, "gallop"), comparisons, strict=True):
        assert comparison["compared_with"] == gallop_run["label"]
        assert comparison["gallop_ratio"] == pytest.approx(
            gallop_run["tok_s"] / run["tok_s"], rel=1e-4
        )
        assert ["gallop", gallop_run["mode"], "p", "unknown"] in [row[:4] for row in rows]


def test_a_key_goes_to_its_own_peer_only(bench):
    keys = {"GALLOP_PEER_API_KEY_VLLM": "first", "GALLOP_PEER_API_KEY_MY_LLAMA_CPP": "second"}
    with Peer() as first, Peer() as second, Peer() as keyless:
        peers = [f"vllm={first.url}", f"my-llama.cpp={second.url}", f"open={keyless.url}"]
        bench(*(f"--peer={peer}" for peer in peers), "--speculate=off", env=keys)
    assert first.authorizations == {"Bearer first"}
    assert second.authorizations == {"Bearer second"}
    assert keyless.authorizations == {None}


@pytest.mark.parametrize("variable", ["GALLOP_PEER_API_KEY", "GALLOP_PEER_API_KEY_A_B"])
def test_a_key_that_could_belong_to_two_peers_is_sent_to_neither(bench, variable):
    with Peer() as first, Peer() as second:
        peers = ["--peer", f"a-b={first.url}", "--peer", f"a.b={second.url}"]
        bench(*peers, env={variable: "secret"}, status=2)
    assert not first.calls and not second.calls
    assert "GALLOP_PEER_API_KEY_A_B" in bench.result.stderr and "secret" not in bench.result.stderr


@pytest.mark.parametrize(
    ("mode", "cause"), [("p=fast", "NAME=target-only"), ("q=speculative", "no --peer")]
)
def test_invalid_peer_mode_is_rejected(bench, mode, cause):
    with Peer() as peer:
        bench("--peer", f"p={peer.url}", "--peer-mode", mode, status=2)
    assert cause in bench.result.stderr
