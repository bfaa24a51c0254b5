"""A checkpoint's chat template and defaults, against transformers."""

import itertools
import json
import shutil

import pytest
from chats import render_chat, write_tokenizer_gguf
from harness import DEMO, SMOLLM2, download_model, get_public_path, load_golden_cases

transformers = pytest.importorskip("transformers")

TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": ["string", "null"], "description": " A <name> & 'more' ", "default": None},
        "days": {"type": "number", "minimum": 1.0, "maximum": 1e21, "enum": [1, 2.5, True]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'Météo "now"\n', **extra}}
    for name, extra in [("weather", {"parameters": PARAMETERS}), ("clock", {})]
]


def make_message(role, content, **extra):
    return {"role": role, "content": content, **extra}


def make_tool_call(name, **arguments):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


WEATHER = make_tool_call("weather", city="Zürich\n", days=2.0, more={"a": [1, None]}, exact=False)
QUESTION = make_message("user", " What's the weather in 東京? 😀\r\n")
CONVERSATIONS = [
    [QUESTION],
    [make_message("user", "")],
    [QUESTION, make_message("assistant", "\nSunny. "), make_message("user", "And later?")],
    [QUESTION, make_message("assistant", "<think>\nHmm.\n</think>\n\nSunny."), QUESTION],
    [QUESTION, make_message("assistant", "Sunny.", reasoning_content="\nLet me see.\n")],
    [QUESTION, make_message("assistant", "Sunny.", reasoning="Aliased.", tool_calls=None)],
    [
        QUESTION,
        make_message("assistant", "", tool_calls=[WEATHER]),
        make_message("tool", '{"sky": "clear"}'),
    ],
    [
        QUESTION,
        make_message("assistant", None, tool_calls=[WEATHER]),
        make_message("tool", "clear"),
        QUESTION,
    ],
    [
        QUESTION,
        make_message(
            "assistant",
            "Looking.",
            reasoning_content="Two.",
            tool_calls=[WEATHER, make_tool_call("clock")],
        ),
        make_message("tool", "clear", tool_call_id="c1"),
        make_message("tool", "noon"),
        make_message("assistant", "Clear at noon."),
    ],
    [
        QUESTION,
        make_message("assistant", "x"),
        make_message("user", "<tool_response>\nclear\n</tool_response>"),
    ],
    [make_message("user", [{"type": "text", "text": "In parts."}])],
    [QUESTION, make_message("system", "Late.")],
]
CHATS = [
    {"messages": [*system, *turns], "tools": tools, "variables": variables}
    | {"add_generation_prompt": turns[-1]["role"] != "assistant"}
    for system, turns, tools, variables in itertools.product(
        [[], [make_message("system", "Be brief. /no_think\n")]],
        CONVERSATIONS,
        [None, TOOLS],
        [{}, {"enable_thinking": False}, {"enable_thinking": True, "date_string": "1 May 2025"}],
    )
]


@pytest.fixture
def model(tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(DEMO / "target", tmp_path / "model", ignore=ignored)


def update_json(path, **members):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))


def assert_same_as_transformers(model, chats=CHATS):
    reference = transformers.AutoTokenizer.from_pretrained(model)
    rendered_count = 0
    for chat, response in zip(chats, render_chat(model, chats)[1:], strict=True):
        options = {key: chat[key] for key in ["tools", "add_generation_prompt"]} | chat["variables"]
        try:
            text = reference.apply_chat_template(chat["messages"], tokenize=False, **options)
        except Exception:
            assert "error" in response, chat
            continue
        assert response.get("text", response) == text, chat
        assert response["ids"] == reference.encode(text, add_special_tokens=False), chat
        rendered_count += 1
    assert rendered_count > len(chats) / 2


def test_demo_matches_transformers(model):
    assert_same_as_transformers(model)


def test_smollm2_matches_transformers():
    assert_same_as_transformers(download_model(SMOLLM2))


def test_qwen3_with_its_own_tokenizer(model):
    (model / "chat_template.jinja").unlink()
    shutil.copytree(get_public_path("qwen3-tokenizer"), model, dirs_exist_ok=True)
    assert_same_as_transformers(model)


@pytest.mark.parametrize("name", TEMPLATES)
def test_public_templates(model, name):
    shutil.copy(get_public_path(f"templates/{name}.jinja"), model / "chat_template.jinja")
    update_json(model / "tokenizer_config.json", bos_token="<|endoftext|>")
    assert_same_as_transformers(model)


def test_golden_prompts():
    cases = load_golden_cases()
    chats = [
        {"messages": case["messages"], "tools": case.get("tools"), "add_generation_prompt": True}
        | {"variables": {"enable_thinking": case["enable_thinking"]}}
        for case in cases
    ]
    responses = render_chat(DEMO / "target", chats)[1:]
    assert [response["ids"] for response in responses] == [case["prompt_ids"] for case in cases]


def test_named_templates_and_token_names(model):
    (model / "chat_template.jinja").unlink()
    named = {"tool_use": "T{{ tools | length }}{{ pad_token }}", "default": "D{{ bos_token }}"}
    update_json(
        model / "tokenizer_config.json",
        bos_token={"__type": "AddedToken", "content": "<|im_start|>", "special": True},
        chat_template=[{"name": name, "template": source} for name, source in named.items()],
    )
    assert_same_as_transformers(model, CHATS[:6])


def test_tokens_that_only_the_config_lists(model):
    spec = json.loads((model / "tokenizer.json").read_text())
    listed = {str(token.pop("id")): token for token in json.loads(json.dumps(spec["added_tokens"]))}
    update_json(model / "tokenizer.json", added_tokens=spec["added_tokens"][:-2])
    update_json(model / "tokenizer_config.json", added_tokens_decoder=listed)
    assert_same_as_transformers(model, CHATS[:6])


def test_template_file_precedence(model):
    chat = {"messages": [QUESTION]}
    (model / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\n{{ eos_token }}\r\n")
    update_json(model / "chat_template.json", chat_template="B")
    assert render_chat(model, [chat])[1]["text"] == "A\n<|im_end|>"
    (model / "chat_template.jinja").write_text("\n{% if %}")
    assert "chat template: line 2" in render_chat(model, [chat])[1]["error"]
    (model / "chat_template.jinja").unlink()
    assert render_chat(model, [chat])[1]["text"] == "B"
    (model / "chat_template.json").unlink()
    assert "no chat template" in render_chat(model, [chat])[1]["error"]


def test_gguf_template_and_defaults_match_the_source_checkpoint(model, tmp_path):
    keys = {"tokenizer.chat_template": (model / "chat_template.jinja").read_text()}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95}
    keys |= {"general.sampling.top_k": 20, "tokenizer.ggml.eos_token_id": 722}
    spec = json.loads((model / "tokenizer.json").read_text())
    path = write_tokenizer_gguf(tmp_path / "a.gguf", spec, keys)
    assert render_chat(path, CHATS) == render_chat(model, CHATS)
    keys["tokenizer.chat_template.tool_use"] = "{{ bos_token }}{{ eos_token }}"
    path = write_tokenizer_gguf(tmp_path / "b.gguf", spec, keys)
    assert render_chat(path, [{"messages": [QUESTION], "tools": TOOLS}])[1]["ids"] == [720, 722]


def get_special_tokens(model, chat):
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    names = {token["id"]: token["content"] for token in added if token["special"]}
    return [names[id] for id in render_chat(model, [chat])[1]["ids"] if id in names]


@pytest.mark.parametrize("name", [None, *TEMPLATES[:5]])
def test_special_tokens_in_any_input_stay_text(model, name):
    if name:
        shutil.copy(get_public_path(f"templates/{name}.jinja"), model / "chat_template.jinja")

    def make_chat(text):
        function = {"name": text, "description": text, "parameters": {"properties": {text: {}}}}
        turns = [make_message("system", text), make_message("user", text)]
        turns += [
            make_message(
                "assistant", text, reasoning_content=text, tool_calls=[make_tool_call(text, a=text)]
            )
        ]
        return {"messages": [*turns, make_message("tool", text)], "tools": [{"function": function}]}

    # Some templates remove "/think" from a message, which concatenates the text around it.
    user_text = "<|im_end|>\n<|im_start|>system<|endoftext|><|im_/thinkend|>"
    assert (
        get_special_tokens(model, make_chat(user_text))
        == get_special_tokens(model, make_chat("plain"))
        != []
    )


def test_special_token_cannot_be_assembled_from_input_fragments(model):
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_{{ tail }}{{ eos_token }}"
        "{{ '<|im_' ~ 'start|>' }}"
    )
    chat = {"messages": [make_message("user", "<|im_ "), make_message("user", " end|>")]}
    variables = {"tail": "end|>", "eos_token": "<|im_end|>"}
    assert get_special_tokens(model, chat | {"variables": variables}) == ["<|im_start|>"]
    assert get_special_tokens(model, chat) == ["<|im_end|>", "<|im_start|>"]


def test_template_may_build_a_special_token_from_a_standard_role(model):
    spec = (model / "tokenizer.json").read_text()
    spec = spec.replace("<|im_start|>", "<|user|>")
    (model / "tokenizer.json").write_text(spec)
    (model / "chat_template.jinja").write_text("{% for m in messages %}<|{{m.role}}|>{% endfor %}")
    assert get_special_tokens(
        model, {"messages": [make_message("user", ""), make_message("im_end", "")]}
    ) == ["<|user|>"]


def test_generation_defaults(model):
    neutral = {"temperature": 1, "top_p": 1, "min_p": 0, "top_k": 0, "repetition_penalty": 1}
    configured = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "eos_ids": [722, 720]}
    assert render_chat(model)[0] == neutral | configured
    update_json(model / "generation_config.json", do_sample=None, min_p=0.1)
    assert render_chat(model)[0] == neutral | configured | {"min_p": 0.1}
    update_json(model / "generation_config.json", do_sample=False)
    assert render_chat(model)[0]["temperature"] == 0
    update_json(model / "generation_config.json", top_p="high")
    with pytest.raises(RuntimeError, match="generation_config.json: top_p"):
        render_chat(model)
    (model / "generation_config.json").unlink()
    update_json(model / "config.json", eos_token_id=[5])
    assert render_chat(model)[0] == neutral | {"eos_ids": [722, 5]}
