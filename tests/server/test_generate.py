"""SGLang's routes, against the demo model's golden outputs."""

import json
import random

import pytest
from clients import find_golden_case, request_error, request_stream
from harness import DEMO, load_golden_cases
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(DEMO / "target" / "tokenizer.json"))
GREEK = find_golden_case("Say hello in Greek", thinking=True)
COUNT = find_golden_case("Count from")


def make_body(golden_case, **options):
    greedy = {"temperature": 0, "max_new_tokens": golden_case["max_new_tokens"]}
    return {"text": golden_case["prompt"], "sampling_params": {**greedy, **options}}


def test_response_text_excludes_stop_token(server):
    response = server.json(
        "/generate", {**make_body(GREEK), "rid": "mine", "lora_path": None, "new": 1}
    )
    meta, ids = response["meta_info"], GREEK["output_ids"]
    assert (response["text"], response["output_ids"]) == (GREEK["text"], ids)
    assert (meta["id"], meta["prompt_tokens"]) == ("mine", len(GREEK["prompt_ids"]))
    assert meta["finish_reason"] == {"type": "stop", "matched": ids[-1]}
    assert meta["spec_accept_length"] == len(ids) / meta["spec_verify_ct"] > 2
    untrimmed = server.json("/generate", make_body(GREEK, no_stop_trim=True))
    assert untrimmed["text"] == GREEK["text"] + "<|im_end|>"


def test_batch_preserves_order_and_per_prompt_options(server):
    request = {
        "input_ids": [GREEK["prompt_ids"], COUNT["prompt_ids"]],
        "sampling_params": [{"top_k": 1, "max_new_tokens": n, "n": 2} for n in (3, 0)],
        "return_logprob": [True, False],
        "rid": "b",
    }
    responses = server.json("/generate", request)
    assert [r["output_ids"] for r in responses] == [GREEK["output_ids"][:3]] * 2 + [[]] * 2
    assert [r["meta_info"]["id"] for r in responses] == ["b_0", "b_0", "b_1", "b_1"]
    assert ["output_token_logprobs" in r["meta_info"] for r in responses] == [1, 1, 0, 0]
    assert responses[0]["meta_info"]["finish_reason"] == {"type": "length", "length": 3}
    assert len(server.json("/generate", {"text": ["Hi"]})) == 1


def test_stream_is_cumulative_and_equals_non_streamed_response(server):
    cases = load_golden_cases()[:12]
    request = {**make_body(GREEK), "text": [c["prompt"] for c in cases], "return_logprob": True}
    events = request_stream(server, "/generate", request)
    for index, non_streamed in enumerate(server.json("/generate", request)):
        *running, last = [e for e in events if e["index"] == index]
        assert running and last["text"] == non_streamed["text"] == cases[index]["text"]
        for key in ("output_token_logprobs", "finish_reason", "completion_tokens"):
            assert last["meta_info"][key] == non_streamed["meta_info"][key]
        for event in running:
            assert event["meta_info"]["finish_reason"] is None
            assert last["text"].startswith(event["text"])
            n = event["meta_info"]["completion_tokens"]
            assert event["output_ids"] == last["output_ids"][:n]


def test_stop_string_truncates_output_at_first_match(server):
    rng = random.Random(1)
    for golden_case in rng.choices([GREEK, COUNT, find_golden_case("Say hello in Chinese")], k=40):
        text, ids = golden_case["text"], golden_case["output_ids"]
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 6)]
        n = next(n for n in range(len(ids) + 1) if stop in TOKENIZER.decode(ids[:n]))
        request = make_body(golden_case, stop=["never said", stop])
        for response in (
            server.json("/generate", request),
            request_stream(server, "/generate", request)[-1],
        ):
            assert (response["text"], response["output_ids"]) == (text[: text.index(stop)], ids[:n])
            assert response["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_random_bytes_are_decoded_as_the_tokenizers_library_does(server):
    options = {"temperature": 100, "sampling_seed": 2**64 - 1, "n": 16, "ignore_eos": True}
    for response in server.json("/generate", make_body(GREEK, **options)):
        assert response["text"] == TOKENIZER.decode(response["output_ids"])


def test_prompt_logprobs_match_golden(server):
    ids, prompt_token_count = GREEK["prompt_ids"] + GREEK["output_ids"], len(GREEK["prompt_ids"])
    request = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    request |= {"top_logprobs_num": 2, "return_text_in_logprobs": True}
    meta = server.json("/generate", {**request, "logprob_start_len": 0})["meta_info"]
    assert meta["input_token_logprobs"][0] == [None, ids[0], "<|im_start|>"]
    assert [triple[1] for triple in meta["input_token_logprobs"]] == ids
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None] + [2] * (len(ids) - 1)
    suffix_meta = server.json("/generate", {**request, "logprob_start_len": prompt_token_count})[
        "meta_info"
    ]
    assert [triple[0] for triple in suffix_meta["input_token_logprobs"]] == pytest.approx(
        [top[0][1] for top in GREEK["top5"]], abs=0.15
    )


def test_sampling_is_reproducible_only_with_seed(server):
    def sample_ids(**options):
        return server.json("/generate", make_body(GREEK, temperature=5, **options))["output_ids"]

    assert sample_ids() != sample_ids()
    assert sample_ids(sampling_seed=2**53 + 1) == sample_ids(sampling_seed=2**53 + 1)
    assert sample_ids(sampling_seed=2**53 + 1) != sample_ids(sampling_seed=2**53)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", 0),
        ("top_k", 1.5),
        ("min_p", 2),
        ("max_new_tokens", -1),
        ("max_new_tokens", 2**31 - 1),
        ("min_new_tokens", 1000),
        ("repetition_penalty", 0),
        ("n", 129),
        ("stop", [1]),
        ("stop", ["x"] * 257),
        ("stop", "x" * 1025),
        ("stop_token_ids", [10**6]),
        ("logit_bias", {"x": 1}),
        ("sampling_seed", 2**64),
        ("regex", "a+"),
    ],
)
def test_error_names_invalid_option(server, field, value):
    request = {**make_body(GREEK, **{field: value}), "stream": True}
    assert field in request_error(server, "/generate", request)["message"]


@pytest.mark.parametrize(
    ("request_body", "cause"),
    [
        ({}, "text or input_ids"),
        ({"text": ""}, "text"),
        ({"text": ["a", 1]}, "text"),
        ({"text": ["a"] * 4097}, "4096"),
        ({"input_ids": []}, "input_ids"),
        ({"input_ids": [1, -1]}, "input_ids"),
        ({"input_ids": [[1], [10**6]]}, "input_ids"),
        ({"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"text": "a", "top_logprobs_num": 21}, "top_logprobs_num"),
        ({"text": "a", "stream": "yes"}, "stream"),
        ({"text": "a" * 2**20}, "maximum context length"),
        (b'{"text": "a",}', "line 1"),
        (b'{"text": "\xff"}', "UTF-8"),
        (b"[]", "object"),
        (b"[" * 1000, "nested"),
        (b'{"x": [' + b"0," * 2_000_001 + b"0]}", "JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_error_names_cause(server, request_body, cause):
    assert cause in request_error(server, "/generate", request_body)["message"]


def test_body_with_bom_crlf_and_null_options_is_accepted(server):
    request = {**make_body(GREEK, stop=None, top_p=None, n=None), "stream": None, "input_ids": None}
    saved = json.dumps(request, indent=2).replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n\r\n"
    assert server.json("/generate", saved)["text"] == GREEK["text"]


def test_cache_flush_succeeds_immediately_after_response(server):
    def get_cached_token_count():
        request = {"input_ids": COUNT["prompt_ids"] + COUNT["output_ids"][:60]}
        request["sampling_params"] = {"max_new_tokens": 2}
        return server.json("/generate", request)["meta_info"]["cached_tokens"]

    for method_body in [None, b""] * 5:
        assert server.request("/flush_cache", method_body)[0] == 200
        assert get_cached_token_count() == 0
        assert get_cached_token_count() > 0


def test_routes_used_by_sglang_router(server):
    assert server.request("/health") == server.request("/health_generate") == (200, b"")
    name = server.json("/v1/models")["data"][0]["id"]
    for prefix in "/", "/get_":
        assert server.json(prefix + "model_info")["architectures"] == ["Qwen3ForCausalLM"]
        info = server.json(prefix + "server_info")
        assert (info["served_model_name"], info["dp_size"]) == (name, 1)
        assert info["internal_states"][0]["n_running"] == 0
    assert server.json("/get_load")[0]["num_tokens"] == 0
    assert server.json("/v1/loads")["aggregate"]["total_tokens"] == 0
    assert server.request("/abort_request", {"rid": "unknown"})[0] == 200
    assert "/nothing" in request_error(server, "/nothing", None, 404)["message"]
    assert "POST" in request_error(server, "/generate", None, 405)["message"]


def test_tokenize_and_detokenize(server):
    text, ids = GREEK["prompt"], GREEK["prompt_ids"]
    assert server.json("/tokenize", {"prompt": text})["tokens"] == ids
    assert server.json("/tokenize", {"messages": GREEK["messages"]})["tokens"] == ids
    assert server.json("/tokenize", {"prompt": [text, ""]})["count"] == [len(ids), 0]
    assert server.json("/detokenize", {"tokens": ids})["text"] == text
    both = {"tokens": [GREEK["output_ids"], []], "skip_special_tokens": True}
    assert server.json("/detokenize", both)["text"] == [GREEK["text"], ""]
    assert request_error(server, "/detokenize", {"tokens": [-1]})["param"] == "tokens"
