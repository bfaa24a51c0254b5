"""A trained hybrid and its draft: rolling back and resuming recurrent state is bit-exact."""

import shutil

import pytest
from harness import DEMO, GALLOP, GALLOP_SIM, ROOT, load_golden_cases, serve

HYBRID = ROOT / "tests" / "models" / "hybrid"
DRAFT = ["--draft", HYBRID / "dflash"]
BASELINE_FLAGS = ["--speculate", "off", "--no-prefix-cache"]
CASES = load_golden_cases()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hybrid")
    shutil.copytree(HYBRID / "target", directory, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DEMO / "target" / name, directory)
    return directory


@pytest.fixture(params=["cpu", "simulator"])
def device(request):
    """Returns a function that starts a server, and the number of cases to run on it."""
    if request.param == "cpu":
        return (lambda *args: serve(*args, "--device", "cpu", program=GALLOP)), len(CASES)
    if not GALLOP_SIM.exists():
        pytest.skip("the CUDA simulator is not built")
    flags = [
        "--device",
        "cuda",
        "--max-running-requests",
        3,
        "--max-batch-tokens",
        128,
    ]
    return (lambda *args: serve(*args, *flags, program=GALLOP_SIM)), 2


def make_sampling_params(seed, output_length):
    """Even seeds are greedy."""
    return {
        "max_new_tokens": output_length,
        "ignore_eos": True,
        "temperature": seed % 2,
        "sampling_seed": seed,
    }


def generate(server, ids, seed, output_length=40):
    body = {
        "input_ids": ids,
        "sampling_params": make_sampling_params(seed, output_length),
        "return_logprob": True,
    }
    return server.json("/generate", body)["meta_info"]


def generate_all(server, case_count, output_length=40):
    """Sends one request, so that the cases are batched together."""
    body = {
        "input_ids": [case["prompt_ids"] for case in CASES[:case_count]],
        "return_logprob": True,
    }
    body["sampling_params"] = [
        make_sampling_params(seed, output_length) for seed in range(case_count)
    ]
    return [reply["meta_info"] for reply in server.json("/generate", body)]


def get_logprobs(replies):
    return [reply["output_token_logprobs"] for reply in replies]


def test_partly_accepted_drafts_leave_the_output_unchanged(target, device):
    start, case_count = device
    with start(target, *BASELINE_FLAGS) as server:
        expected = get_logprobs(generate_all(server, case_count))
    for mode in ("chain", "tree", "auto")[: 3 if case_count > 2 else 2]:
        with start(target, *DRAFT, "--speculate", mode) as server:
            replies = generate_all(server, case_count)
        assert get_logprobs(replies) == expected
        if mode != "auto":
            per_round = sum(reply["spec_accept_length"] for reply in replies) / case_count
            assert 1.5 < per_round < 6, "draft tokens must be both accepted and rejected"


def test_preemption_leaves_the_output_unchanged(target):
    with serve(target, "--device", "cpu", *BASELINE_FLAGS) as server:
        expected = get_logprobs(generate_all(server, len(CASES), output_length=120))
    small = ["--max-total-tokens", 400, "--max-batch-tokens", 48, "--pp", 2, "--threads", 1]
    with serve(target, "--device", "cpu", *DRAFT, "--speculate", "tree", *small) as server:
        assert get_logprobs(generate_all(server, len(CASES), output_length=120)) == expected
        assert server.json("/server_info")["internal_states"][0]["n_preemptions"] > 0


def test_the_next_turn_resumes_from_a_checkpoint(target, device):
    start, _ = device
    first = max((case["prompt_ids"] for case in CASES), key=len)[:60]
    suffix = CASES[0]["prompt_ids"][:5]
    with start(target, *DRAFT, "--speculate", "chain") as server:
        reply = [entry[1] for entry in generate(server, first, 0)["output_token_logprobs"]]
        turns = [first + reply + suffix, first[:-4] + suffix]
        replies = [generate(server, ids, 1, output_length=8) for ids in turns]
    assert replies[0]["cached_tokens"] > len(first)
    assert replies[1]["cached_tokens"] == 48
    with start(target, *BASELINE_FLAGS) as server:
        assert get_logprobs(replies) == get_logprobs(
            generate(server, ids, 1, output_length=8) for ids in turns
        )
