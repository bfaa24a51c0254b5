"""Inputs for fuzz_output.c and fuzz_request.c, in the layouts that those files describe."""

import itertools
import json

CALL = '{"name": "f", "arguments": {"s": "東\\"}", "n": [1.0, null]}}'
OUTPUTS = [
    f"<think>\nso\n</think>\n\naaab <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}",
    "<tool_call>\n<function=f>\n<parameter=s>\n東京\n</parameter>\n<parameter=n>\nNone\n"
    "</parameter>\n</function>\n</tool_call>",
    f'{CALL.replace("arguments", "parameters")}; {{"type": "function"}}',
]

SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}}, "required": ["s"]}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SAMPLING = {"temperature": 0.5, "top_k": 2, "stop": ["aab"], "seed": 1, "logit_bias": {"1": 2}}
SAMPLING |= {"n": 2, "stop_token_ids": [3], "skip_special_tokens": False, "no_stop_trim": True}
USER = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}

GENERATE = {"text": ["a", "b"], "rid": ["x", "y"], "sampling_params": [SAMPLING, None]}
GENERATE |= {"return_logprob": True, "top_logprobs_num": [2, 0], "logprob_start_len": 0}
CHAT = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "auto", **SAMPLING}
CHAT |= {"logprobs": True, "top_logprobs": 2, "thinking_budget": 9, "return_meta_info": True}
CHAT |= {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"x": 1}}
CHAT["messages"] = [
    USER,
    {"role": "assistant", "tool_calls": [{"id": "c", "function": json.loads(CALL)}]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]
RESPONSES = {"instructions": "i", "tools": [FUNCTION], "reasoning": {"effort": "low"}}
RESPONSES["input"] = [
    USER,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "so"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
]
MESSAGES = {"max_tokens": 99, "system": "x-anthropic-billing-header: cch=1;"}
MESSAGES |= {"thinking": {"type": "enabled", "budget_tokens": 9}, "stop_sequences": ["x"]}
MESSAGES["tools"] = [{"name": "f", "input_schema": SCHEMA}]
MESSAGES["messages"] = [
    USER,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
]
REQUESTS = [
    (0, GENERATE),
    (0, {"input_ids": [1, 2], "sampling_params": {"json_schema": json.dumps(SCHEMA)}}),
    (1, CHAT),
    (1, {**CHAT, "response_format": FORMAT, "continue_final_message": True}),
    (2, {"prompt": ["a b", [1, 2]], "echo": True, "logprobs": 2, **SAMPLING}),
    (3, RESPONSES),
    (3, {"input": "Hi", "text": {"format": FORMAT}}),
    (4, MESSAGES),
    (4, {**MESSAGES, "tool_choice": {"type": "tool", "name": "f"}}),
]


def write_output_seeds(directory):
    for (index, text), rules in itertools.product(enumerate(OUTPUTS), range(16)):
        (directory / f"{index}-{rules}").write_bytes(bytes([rules, rules]) + text.encode())


def write_request_seeds(directory):
    for (index, (protocol, body)), is_stream in itertools.product(
        enumerate(REQUESTS), (False, True)
    ):
        text = json.dumps({**body, "stream": is_stream}) + "\0" + OUTPUTS[0]
        (directory / f"{index}-{is_stream}").write_bytes(bytes([protocol]) + text.encode())
