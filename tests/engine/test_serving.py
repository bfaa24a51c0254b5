"""The demo pair through HTTP: golden outputs, and batch invariance under memory pressure."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import read_safetensors
from harness import DEMO, load_golden_cases, serve
from safetensors.numpy import save_file

CASES = load_golden_cases()


@pytest.mark.parametrize("draft", ["dflash", "dflash-sliding", "dflash2"])
def test_golden_cases_with_a_chain(draft):
    with serve(DEMO / "target", "--draft", DEMO / draft, "--speculate", "chain") as server:
        responses = server.json(
            "/generate",
            {
                "text": [case["prompt"] for case in CASES],
                "sampling_params": {"temperature": 0, "max_new_tokens": 96},
                "return_logprob": True,
                "logprob_start_len": 0,
            },
        )
    for case, response in zip(CASES, responses, strict=True):
        meta = response["meta_info"]
        assert [entry[1] for entry in meta["input_token_logprobs"]] == case["prompt_ids"]
        assert response["output_ids"] == case["output_ids"]
        assert response["text"] == case["text"]
        logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
        assert logprobs == pytest.approx([top[0][1] for top in case["top5"]], abs=0.15)
    expected_verify_count = sum(len(case["drafts"][draft]["tokens_per_round"]) for case in CASES)
    verify_count = sum(response["meta_info"]["spec_verify_ct"] for response in responses)
    assert verify_count == pytest.approx(expected_verify_count, rel=0.03)


def make_random_request(rng):
    case = rng.choice([case for case in CASES if len(case["prompt_ids"]) < 64])
    options = {
        "max_new_tokens": rng.randrange(60, 160),
        "ignore_eos": True,
        "temperature": rng.choice([0, 0.7, 1.2]),
        "top_p": rng.choice([1, 0.9]),
        "top_k": rng.choice([-1, 20]),
        "min_p": rng.choice([0, 0.02]),
        "frequency_penalty": rng.choice([0, 0, 0.5]),
        "repetition_penalty": rng.choice([1, 1, 1.2]),
        "stop": rng.choice([[], [], ["return result"]]),
        "sampling_seed": rng.getrandbits(62),
    }
    return {
        "input_ids": case["prompt_ids"],
        "sampling_params": options,
        "return_logprob": True,
        "top_logprobs_num": 3,
    }


def generate_output(server, request):
    response = server.json("/generate", request)
    compared_keys = ["output_token_logprobs", "output_top_logprobs", "finish_reason"]
    return (
        response["text"],
        response["output_ids"],
        [response["meta_info"][key] for key in compared_keys],
    )


@pytest.mark.parametrize("mode", ["auto", "chain", "tree"])
def test_32_concurrent_requests_with_preemption_are_batch_invariant(mode):
    rng = random.Random(1)
    requests = [make_random_request(rng) for _ in range(32)]
    with serve("--device=cpu", "--speculate=off", "--no-prefix-cache", "--threads=1") as server:
        expected = [generate_output(server, request) for request in requests]
    constrained_server = serve("--device=cpu", "--speculate", mode, "--max-total-tokens=512")
    with constrained_server as server, ThreadPoolExecutor(32) as pool:
        actual = list(pool.map(lambda request: generate_output(server, request), requests))
        stats = server.json("/server_info")["internal_states"][0]
    assert actual == expected
    assert stats["n_preemptions"] > 0
    assert stats["n_used_tokens"] == 0


def test_choices_differ_and_are_reproducible_with_a_seed():
    request = {
        "messages": [{"role": "user", "content": "Tell me a story about the fox."}],
        "n": 4,
        "seed": 7,
        "temperature": 1,
    }
    with serve() as server:
        first, second = (server.json("/v1/chat/completions", request)["choices"] for _ in range(2))
    assert first == second
    assert len({choice["message"]["content"] for choice in first}) > 1


def test_nan_logits_fail_only_the_request_that_has_them(tmp_path):
    nan_token = 766
    directory = shutil.copytree(DEMO / "target", tmp_path / "target")
    tensors = read_safetensors(directory / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.embed_tokens.weight"][nan_token] = float("nan")
    save_file(tensors, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text()) | {"tie_word_embeddings": False}
    (directory / "config.json").write_text(json.dumps(config))

    def send_request(case, extra):
        options = {"temperature": 0, "max_new_tokens": 96}
        request = {"input_ids": case["prompt_ids"] + extra, "sampling_params": options}
        return server.request("/generate", request)

    # The pool is small, so other requests reuse pages that contain NaN.
    options = ["--draft", DEMO / "dflash", "--speculate=tree", "--max-total-tokens=512"]
    with serve(directory, *options) as server, ThreadPoolExecutor(8) as pool:
        inputs = [(case, [nan_token] * 20 * (i % 2)) for i, case in enumerate(CASES)]
        responses = list(pool.map(lambda pair: send_request(*pair), inputs))
        assert server.request("/health")[0] == 200
    for (case, extra), (status, body) in zip(inputs, responses, strict=True):
        if extra:
            assert status == 500
            assert b"not finite" in body
        else:
            assert json.loads(body)["output_ids"] == case["output_ids"]
