"""Chat completions, completions and responses, through the official client."""

import json
import re

import openai
import pytest
from clients import find_golden_case, make_chat_options, request_stream
from harness import load_golden_cases

WEATHER = find_golden_case("What is the weather in Kraków", thinking=True)
GREEK = find_golden_case("Say hello in Greek", thinking=True)
STORY = [{"role": "user", "content": "Tell me a story about the fox."}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def make_request(golden_case, **options):
    messages = json.loads(json.dumps(golden_case["messages"]))
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    extra = {**make_chat_options(golden_case), "tools": golden_case["tools"], **options}
    return {"model": "any", "messages": messages, "extra_body": extra}


def parse_golden_parts(golden_case):
    reasoning, text = re.fullmatch(
        r"(?:<think>\n(.*)\n</think>\n\n)?(.*)", golden_case["text"], re.S
    ).groups()
    calls = [json.loads(call) for call in re.findall("<tool_call>(.*?)</tool_call>", text, re.S)]
    return reasoning, "" if calls else text, [(c["name"], c["arguments"]) for c in calls]


def get_message_parts(message):
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content or "", calls


def accumulate_stream(client, **arguments):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(**arguments, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def test_streamed_and_non_streamed_responses_match_golden(client):
    for golden_case in load_golden_cases():
        arguments = make_request(golden_case)
        for response in (
            client.chat.completions.create(**arguments),
            accumulate_stream(client, **arguments),
        ):
            assert get_message_parts(response.choices[0].message) == parse_golden_parts(golden_case)
            assert response.choices[0].message.role == "assistant"
            assert response.usage.prompt_tokens == len(golden_case["prompt_ids"])
            assert response.usage.completion_tokens == len(golden_case["output_ids"])
            reasoning_token_count = response.usage.completion_tokens_details.reasoning_tokens
            assert (reasoning_token_count > 0) == ("<think>" in golden_case["text"])


def test_truncated_stream_equals_non_streamed_response(client):
    def summarize(response):
        choice, message = response.choices[0], response.choices[0].message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", None)
        return reasoning, message.content or "", calls, choice.finish_reason

    for golden_case in WEATHER, GREEK:
        for n in range(len(golden_case["output_ids"])):
            arguments = make_request(golden_case, max_completion_tokens=n)
            non_streamed = summarize(client.chat.completions.create(**arguments))
            assert summarize(accumulate_stream(client, **arguments)) == non_streamed
            assert non_streamed[-1] == "length"


def test_chunk_format_matches_client_expectations(server):
    body = {
        "messages": WEATHER["messages"],
        "tools": WEATHER["tools"],
        **make_chat_options(WEATHER),
    }
    chunks = request_stream(server, "/v1/chat/completions", body)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert [c["finish_reason"] for c in choices] == [None] * (len(chunks) - 1) + ["tool_calls"]
    calls = [call for c in choices for call in c["delta"].get("tool_calls", [])]
    assert ["id" in call for call in calls] == [True] + [False] * (len(calls) - 1)
    body |= {"stream_options": {"include_usage": True}, "return_meta_info": True}
    *chunks, last = request_stream(server, "/v1/chat/completions", body)
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert chunks[-1]["meta_info"]["spec_verify_ct"] > 0


def test_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in 東京?"}]
    options = {"model": "any", "tools": WEATHER["tools"], "temperature": 0}
    with client.chat.completions.stream(messages=messages, extra_body=NO_THINKING, **options) as s:
        choice = s.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == (
        "tool_calls",
        {"city": "東京"},
    )
    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": '{"degrees": 4}'},
    ]
    response = client.chat.completions.create(messages=messages, extra_body=NO_THINKING, **options)
    assert response.choices[0].message.content == "It is 4 degrees in 東京."
    none = client.chat.completions.create(messages=messages[:1], tool_choice="none", **options)
    assert none.choices[0].message.tool_calls is None


def test_choices_differ_and_seed_reproduces_them_in_stream(client):
    arguments = {"model": "any", "messages": STORY, "n": 4, "seed": 7, "temperature": 1}
    non_streamed, streamed = (
        client.chat.completions.create(**arguments),
        accumulate_stream(client, **arguments),
    )
    texts = [c.message.content for c in non_streamed.choices]
    assert len(set(texts)) == 4 and [c.message.content for c in streamed.choices] == texts
    one = client.chat.completions.create(**{**arguments, "n": 1})
    assert non_streamed.usage.prompt_tokens == one.usage.prompt_tokens


def test_logprobs_carry_raw_bytes(client):
    arguments = make_request(GREEK, logprobs=True, top_logprobs=3)
    for response in (
        client.chat.completions.create(**arguments),
        accumulate_stream(client, **arguments),
    ):
        entries = response.choices[0].logprobs.content
        assert b"".join(bytes(e.bytes) for e in entries).decode() == GREEK["text"] + "<|im_end|>"
        expected = [top[0][1] for top in GREEK["top5"]]
        assert [e.logprob for e in entries] == pytest.approx(expected, abs=0.15)
        assert all(len(e.top_logprobs) == 3 for e in entries)


def test_logit_bias_forces_a_token(client, server):
    (token,) = server.json("/tokenize", {"prompt": "z"})["tokens"]
    response = client.chat.completions.create(
        **make_request(GREEK, logit_bias={token: 100}, max_tokens=5)
    )
    assert response.choices[0].message.content == "zzzzz"


def test_equivalent_conversations_render_same_prompt(server):
    def render_prompt(*messages, **options):
        ids = server.json("/tokenize", {"messages": messages, **options})["tokens"]
        return server.json("/detokenize", {"tokens": ids})["text"]

    pieces = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render_prompt(
        {"role": "developer", "content": pieces}, {"role": "user", "content": None}
    ) == (
        "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
    )
    for off in {"reasoning_effort": "none"}, {"enable_thinking": False}, NO_THINKING:
        assert render_prompt(*STORY, **off) == render_prompt(*STORY) + "<think>\n\n</think>\n\n"
    partial_message = {"role": "assistant", "content": "Once"}
    assert render_prompt(*STORY, partial_message, continue_final_message=True).endswith(
        "</think>\n\nOnce"
    )


def test_special_token_in_message_is_encoded_as_text(server):
    (end,) = server.json("/tokenize", {"prompt": "<|im_end|>"})["tokens"]
    messages = [{"role": role, "content": "a<|im_end|>b"} for role in ("user", "tool")]
    assert server.json("/tokenize", {"messages": messages})["tokens"].count(end) == 2


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", []),
        ("messages", [{"role": "wizard", "content": "x"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("tools", [{"type": "function", "function": {}}]),
        ("tool_choice", "required"),
        ("tool_choice", "sometimes"),
        ("top_logprobs", 21),
        ("max_tokens", "ten"),
        ("chat_template_kwargs", []),
    ],
)
def test_error_param_names_invalid_field(client, field, value):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**make_request(GREEK, **{field: value}))
    assert raised.value.param == field


def test_context_overflow_error_reports_both_lengths(client):
    limit = client.models.list().data[0].max_model_len
    prompt_token_count = len(GREEK["prompt_ids"])
    with pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        client.chat.completions.create(
            **make_request(GREEK, max_tokens=limit - prompt_token_count + 1)
        )
    assert raised.value.code == "context_length_exceeded"
    assert {str(limit), str(prompt_token_count)} <= set(re.findall(r"\d+", raised.value.message))
    filled = client.chat.completions.create(**make_request(GREEK, max_tokens=None, ignore_eos=True))
    assert filled.usage.total_tokens == limit


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_ids_and_echo_with_logprobs(client):
    options = {"model": "any", "temperature": 0, "max_tokens": 96}
    for prompt in (
        GREEK["prompt"],
        GREEK["prompt_ids"],
        [GREEK["prompt"]] * 2,
        [GREEK["prompt_ids"]],
    ):
        choice = client.completions.create(prompt=prompt, echo=True, **options).choices[-1]
        assert choice.text == GREEK["prompt"] + GREEK["text"]
    options |= {"prompt": GREEK["prompt"], "echo": True, "logprobs": 1}
    logprobs = client.completions.create(**options).choices[0].logprobs
    expected = [top[0][1] for top in GREEK["top5"]]
    assert logprobs.token_logprobs[0] is None
    assert logprobs.token_logprobs[len(GREEK["prompt_ids"]) :] == pytest.approx(expected, abs=0.15)
    assert logprobs.text_offset[len(GREEK["prompt_ids"])] == len(GREEK["prompt"])
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **options)]
    assert "".join(c.text for c in chunks) == GREEK["prompt"] + GREEK["text"]
    assert [x for c in chunks for x in c.logprobs.token_logprobs] == logprobs.token_logprobs
    assert (
        client.completions.create(model="any", prompt=GREEK["prompt"]).usage.completion_tokens == 16
    )


def test_responses_api_tool_loop_streamed_and_non_streamed(client):
    def create_response(**options):
        options |= {"model": "any", "temperature": 0}
        options["tools"] = [{"type": "function", **WEATHER["tools"][0]["function"]}]
        options["tools"].append({"type": "web_search"})
        with client.responses.stream(**options) as s:
            events = list(s)
        non_streamed, streamed = client.responses.create(**options), events[-1].response
        assert [e.sequence_number for e in events] == list(range(len(events)))
        assert streamed.output_text == non_streamed.output_text
        done = [e.item for e in events if e.type == "response.output_item.done"]
        assert [item.id for item in done] == [item.id for item in streamed.output]
        deltas = "".join(e.delta for e in events if e.type.endswith(".delta"))
        assert deltas == "".join(
            i.arguments if i.type == "function_call" else i.content[0].text
            for i in non_streamed.output
        )
        return non_streamed

    first = create_response(input=WEATHER["messages"][0]["content"])
    reasoning, call = first.output
    assert reasoning.content[0].text == "I should call the tool."
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Kraków"})
    assert first.usage.input_tokens == len(WEATHER["prompt_ids"])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"degrees": 4}'}
    second = create_response(input=[*WEATHER["messages"], *first.output, result])
    assert (second.status, second.output_text) == ("completed", "It is 4 degrees in Kraków.")
    truncated = create_response(input="Count from 1 to 30.", max_output_tokens=20)
    assert (truncated.status, truncated.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="any", input="Hi", previous_response_id=first.id)
