"""Helpers for tokenizer and chat template tests."""

import json
import subprocess

from checkpoints import write_gguf
from harness import get_tool_path


def render_chat(model, requests=()):
    """Returns the model's generation defaults, followed by one response per request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(
        [get_tool_path("render_chat"), model], input=lines.encode(), capture_output=True
    )
    if result.returncode:
        raise RuntimeError(result.stderr.decode())
    return [json.loads(line) for line in result.stdout.splitlines()]


def write_tokenizer_gguf(path, spec, keys):
    """Writes a GGUF file without tensors that stores tokenizer.json `spec` as converters do."""
    normal, control, user_defined, unused = 1, 3, 4, 5
    tokens = {id: (text, normal) for text, id in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"], control if added["special"] else user_defined
    rows = [tokens.get(id, (f"[PAD{id}]", unused)) for id in range(len(tokens) + 3)]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
    sizes = {".block_count": 1, ".context_length": 64, ".embedding_length": 128}
    sizes |= {".feed_forward_length": 32, ".attention.head_count": 2}
    text = {"model": "gpt2", "pre": "qwen2", "merges": merges}
    text |= {"tokens": [row[0] for row in rows], "token_type": [row[1] for row in rows]}
    text |= {"bos_token_id": spec["added_tokens"][0]["id"]}
    text = {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    return write_gguf(path, "qwen3", sizes | text | keys, {})
