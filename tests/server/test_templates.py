"""Conversations as coding agents send them, through the published chat templates."""

import shutil

import pytest
from harness import DEMO, get_public_path, serve

TEMPLATES = sorted(get_public_path("templates").glob("*.jinja"))
TOOL = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {}}}}
CALLS = [{"type": "tool_use", "id": p, "name": "read", "input": {"path": p}} for p in ("p1", "p2")]
RESULTS = [{"type": "tool_result", "tool_use_id": p, "content": f"in {p}"} for p in ("p1", "p2")]
MESSAGES = [
    {"role": "user", "content": "Compare them."},
    {"role": "assistant", "content": CALLS},
    {"role": "user", "content": RESULTS},
    {"role": "system", "content": "Be brief now."},
]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_parallel_tool_calls_and_late_system_message_are_accepted(tmp_path, template):
    shutil.copytree(DEMO / "target", tmp_path, dirs_exist_ok=True)
    shutil.copy(template, tmp_path / "chat_template.jinja")
    request = {"system": "You are an agent.", "tools": [TOOL], "max_tokens": 1}
    with serve(tmp_path) as server:
        full_usage = server.json("/v1/messages", {**request, "messages": MESSAGES})["usage"]
        assert full_usage["output_tokens"] == 1
        first_message_usage = server.json(
            "/v1/messages/count_tokens", {**request, "messages": MESSAGES[:1]}
        )
        assert full_usage["input_tokens"] > first_message_usage["input_tokens"]
