"""Schemas, forced tool calls and thinking budgets, through the official clients."""

import copy
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from clients import find_golden_case, request_error
from harness import DEMO, serve

WEATHER = find_golden_case("What is the weather in Lima")
STORY = [{"role": "user", "content": "Tell me a story about the fox."}]


class Place(pydantic.BaseModel):
    city: Literal["Lima", "東京"]
    floor: int = pydantic.Field(ge=-3, le=40)


class Visit(pydantic.BaseModel):
    """Bounded, since the toy model would never end a free string."""

    name: str = pydantic.Field(max_length=8)
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)
    paid: bool | None


VISIT_TOOL = openai.pydantic_function_tool(Visit)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def make_thinking_options(is_enabled, **extra_fields):
    return {"chat_template_kwargs": {"enable_thinking": is_enabled}, **extra_fields}


@pytest.mark.parametrize("enable_thinking", [False, True])
def test_parse_returns_pydantic_model(client, enable_thinking):
    options = {"model": "any", "messages": STORY, "response_format": Visit, "n": 8, "seed": 1}
    response = client.chat.completions.parse(
        **options, extra_body=make_thinking_options(enable_thinking)
    )
    assert all(isinstance(choice.message.parsed, Visit) for choice in response.choices)
    assert any(choice.message.reasoning_content for choice in response.choices) == enable_thinking
    with client.chat.completions.stream(
        **options, extra_body=make_thinking_options(enable_thinking)
    ) as stream:
        streamed = stream.get_final_completion()
    assert [c.message.parsed for c in streamed.choices] == [
        c.message.parsed for c in response.choices
    ]


def test_every_protocol_enforces_schema(client, server):
    parsed = client.responses.parse(
        model="any", input=STORY, text_format=Visit, extra_body={"seed": 1}
    )
    assert isinstance(parsed.output_parsed, Visit)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    config = {"format": {"type": "json_schema", "schema": Visit.model_json_schema()}}
    message = claude.messages.create(
        model="any", max_tokens=500, messages=STORY, output_config=config
    )
    Visit.model_validate_json(message.content[0].text)
    options = {"json_schema": json.dumps(Place.model_json_schema()), "ignore_eos": True}
    for response in server.json("/generate", {"text": ["a", "b"], "sampling_params": options}):
        Place.model_validate_json(response["text"])


def test_json_object_format_returns_object(client, server):
    biases = {server.json("/tokenize", {"prompt": text})["tokens"][0]: 50 for text in '":1}'}
    options = {"response_format": {"type": "json_object"}, "logit_bias": biases, "temperature": 5}
    response = client.chat.completions.create(
        model="any", messages=STORY, n=8, seed=1, extra_body=make_thinking_options(False), **options
    )
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in response.choices)


def test_unsupported_schema_keyword_is_rejected_by_name(server):
    schema = {"type": "object", "properties": {"a": {"$dynamicRef": "#x"}}}
    body = {
        "messages": STORY,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    rejection = request_error(server, "/v1/chat/completions", body)
    assert rejection["param"] == "response_format" and "$dynamicRef" in rejection["message"]


@pytest.mark.parametrize(
    "constraint",
    [{"guided_json": {"const": 1}}, {"tools": [VISIT_TOOL], "tool_choice": "required"}],
)
def test_min_tokens_with_schema_is_rejected(server, constraint):
    body = {"messages": STORY, "min_tokens": 200, **constraint}
    assert request_error(server, "/v1/chat/completions", body)["param"] == "min_tokens"


@pytest.mark.parametrize("template", [None, "<function= <parameter=", "<|start_header_id|>"])
def test_forced_tool_call_works_in_each_tool_format(tmp_path, template):
    for file in (DEMO / "target").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    if template:
        source = "{# " + template + " #}{% for m in messages %}{{ m.content }}{% endfor %}"
        (tmp_path / "chat_template.jinja").write_text(source)
    with serve(
        tmp_path, "--draft", DEMO / "dflash", "--speculate", "chain", "--threads", 1
    ) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        named_choice = {"type": "function", "function": {"name": "Visit"}}
        for choice, tools in (
            (named_choice, [*WEATHER["tools"], VISIT_TOOL]),
            ("required", [VISIT_TOOL]),
        ):
            options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
            options["extra_body"] = {"thinking_budget": 8}
            response = client.chat.completions.create(
                model="any", messages=STORY, n=8, seed=1, **options
            )
            for completion in response.choices:
                (call,) = completion.message.tool_calls
                assert (completion.finish_reason, call.function.name) == ("tool_calls", "Visit")
                Visit.model_validate_json(call.function.arguments, strict=True)


def test_strict_tool_call_is_optional_but_matches_schema(client):
    def get_message(golden_case, is_strict):
        function = copy.deepcopy(golden_case["tools"][0]["function"]) | {"strict": is_strict}
        function["parameters"]["properties"]["city"]["const"] = "Oslo"
        return (
            client.chat.completions.create(
                model="any",
                messages=golden_case["messages"],
                tools=[{"type": "function", "function": function}],
                temperature=0,
                extra_body=make_thinking_options(False),
            )
            .choices[0]
            .message
        )

    assert "Oslo" not in get_message(WEATHER, False).tool_calls[0].function.arguments
    assert json.loads(get_message(WEATHER, True).tool_calls[0].function.arguments) == {
        "city": "Oslo"
    }
    assert get_message(find_golden_case('{"degrees": 7}'), True).content.startswith("It is")


def test_thinking_budget_ends_reasoning(client):
    golden_case = find_golden_case(
        "Write a Python function for the maximum of a list of cookies", thinking=True
    )
    for budget in 0, 1, 5:
        options = {"temperature": 0, "max_tokens": 40, "extra_body": {"thinking_budget": budget}}
        response = client.chat.completions.create(
            model="any", messages=golden_case["messages"], **options
        )
        assert response.usage.completion_tokens_details.reasoning_tokens == budget + len(
            ["open", "close"]
        )
        assert response.choices[0].message.content


def test_constrained_output_is_identical_with_speculation(server):
    body = {"messages": WEATHER["messages"], "tools": WEATHER["tools"], "tool_choice": "required"}
    body |= {"n": 8, "seed": 3, "temperature": 1.5, "max_tokens": 80, "thinking_budget": 6}
    speculative = server.json(
        "/v1/chat/completions", {**body, "return_meta_info": True, "logprobs": True}
    )
    with serve("--speculate", "off", "--threads", 1) as baseline_server:
        baseline = baseline_server.json("/v1/chat/completions", {**body, "logprobs": True})
    assert [c["logprobs"] for c in speculative["choices"]] == [
        c["logprobs"] for c in baseline["choices"]
    ]
    assert max(c["meta_info"]["spec_accept_length"] for c in speculative["choices"]) > 2
