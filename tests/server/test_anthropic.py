"""/v1/messages, through the official client."""

import anthropic
import pytest
from clients import find_golden_case

WEATHER = find_golden_case("What is the weather in Kraków", thinking=True)
COUNT = find_golden_case("Count from")
FUNCTION = WEATHER["tools"][0]["function"]
TOOLS = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def create_message(client, messages, **options):
    """Returns the non-streamed message, after asserting that the streamed one equals it."""

    def summarize(message):
        keys = {"type", "text", "thinking", "name", "input"}
        blocks = [block.model_dump(include=keys) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    options = {"model": "any", "max_tokens": 96, "extra_body": {"temperature": 0}, **options}
    non_streamed = client.messages.create(messages=messages, **options)
    with client.messages.stream(messages=messages, **options) as stream:
        assert summarize(stream.get_final_message()) == summarize(non_streamed)
    return non_streamed


def test_tool_loop_with_thinking(client):
    options = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = create_message(client, WEATHER["messages"], **options)
    thinking, call = first.content
    assert thinking.thinking == "I should call the tool."
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Kraków"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id}
    result["content"] = [{"type": "text", "text": '{"degrees": 4}'}]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create_message(client, WEATHER["messages"] + turns, **options)
    assert (second.stop_reason, second.content[-1].text) == (
        "end_turn",
        "It is 4 degrees in Kraków.",
    )


def test_stop_reasons(client):
    stopped = create_message(client, COUNT["messages"], stop_sequences=[", 12"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", 12")
    assert stopped.content[0].text == "7, 8, 9, 10, 11"
    assert create_message(client, COUNT["messages"], max_tokens=3).stop_reason == "max_tokens"
    assert create_message(client, COUNT["messages"], max_tokens=20000).stop_reason == "end_turn"


def test_final_assistant_message_is_continued(client):
    response = create_message(
        client, [*COUNT["messages"], {"role": "assistant", "content": "7, 8, 9"}]
    )
    assert response.content[0].text.startswith(", 10, 11")


def test_billing_header_does_not_prevent_prefix_cache_hits(client):
    def make_system_prompt(billing_hash):
        header = f"x-anthropic-billing-header: cc_version=2; cch={billing_hash};"
        return [{"type": "text", "text": text} for text in (header, "Be brief. " * 30)]

    options = {"model": "any", "messages": COUNT["messages"]}
    client.messages.create(system=make_system_prompt("1a2b3"), max_tokens=1, **options)
    usage = client.messages.create(
        system=make_system_prompt("f9e8d"), max_tokens=1, **options
    ).usage
    total = client.messages.count_tokens(system=make_system_prompt("77777"), **options).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == total
    assert usage.input_tokens <= 64 < total


def test_count_tokens_counts_the_rendered_prompt(client):
    count = client.beta.messages.count_tokens(model="any", messages=COUNT["messages"])
    assert count.input_tokens == len(COUNT["prompt_ids"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [("word " * 5000, "prompt is too long"), ([{"type": "image"}], "image")],
    ids=["long", "image"],
)
def test_errors_use_anthropic_format(client, content, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
        create_message(client, [{"role": "user", "content": content}])
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "invalid_request_error"
