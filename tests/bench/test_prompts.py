"""Parsing of prompt files, and download of the public datasets."""

import gzip
import json
import os
import random
import subprocess

import pytest
from harness import get_public_path, get_tool_path
from mock_peer import Peer


def run_tool(source, env=None):
    return subprocess.run(
        [get_tool_path("read_prompts"), source],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )


def read_prompts(source, env=None):
    result = run_tool(source, env)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.split("\n") if line]


def make_prompt(text, *follow_ups):
    return [[{"role": "user", "content": text}], list(follow_ups)]


ROWS = b'{"question": "caf\xc3\xa9?"}\n{"prompt": "two"}\n'
LINES = "café?\ntwo\n".encode()


@pytest.mark.parametrize("name, clean", [("a.jsonl", ROWS), ("a", ROWS), ("a.txt", LINES)])
@pytest.mark.parametrize(
    "encode_file",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n \n" + data.replace(b"\n", b" \t\n\n  "),
        lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf"),
        lambda data: data.rstrip(),
        gzip.compress,
    ],
)
def test_bom_line_endings_whitespace_and_gzip_do_not_change_prompts(
    tmp_path, name, clean, encode_file
):
    (tmp_path / name).write_bytes(encode_file(clean))
    assert read_prompts(tmp_path / name) == [make_prompt("café?"), make_prompt("two")]


def test_every_row_format_is_parsed(tmp_path):
    system, user = {"role": "system", "content": "s"}, {"role": "user", "content": "u"}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    rows = [
        {"turns": ["one", "two", "three"], "question": None},
        {"prompt": ["x", "y"]},
        {"messages": [system, user, {"role": "assistant", "content": "the answer"}]},
        {"prompt": [{"role": "user", "content": parts}]},
        "bare",
    ]
    expected = [make_prompt("one", "two", "three"), make_prompt("x", "y"), [[system, user], []]]
    expected += [make_prompt("a\nb"), make_prompt("bare")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    assert read_prompts(tmp_path / "a.jsonl") == read_prompts(tmp_path / "a.json") == expected


def test_text_starting_with_a_bracket_is_not_parsed_as_json(tmp_path):
    (tmp_path / "a.txt").write_text("[INST] hello\n{name} is here\n")
    assert read_prompts(tmp_path / "a.txt") == [
        make_prompt("[INST] hello"),
        make_prompt("{name} is here"),
    ]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", ROWS + b'\r\n{"prompt": "cut', "line 4"),
        ("a.txt", ROWS + b"plain\n", "line 3"),
        ("a.jsonl", b'{"text": "x"}', '"question", "prompt", "turns" or "messages"'),
        ("a.jsonl", b'{"prompt": 3}', '"prompt" must be a string'),
        ("a.jsonl", b'{"turns": []}', '"turns" is empty'),
        ("a.jsonl", b'{"messages": [{"content": "x"}]}', '"role"'),
        ("a.json", b'[{"prompt": "x"}, {"prompt": " "}]', "item 2"),
        ("a.txt", b"ok\ncaf\xe9\n", "line 2 is not UTF-8"),
        ("a.txt", "hello\n".encode("utf-16-le"), "save the file as UTF-8"),
        ("a.txt", b" \n\n", "no prompts"),
        ("a.txt.gz", gzip.compress(LINES * 99)[:-9], "damaged"),
        ("a.csv", b"prompt\nhello\n", "JSON Lines"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    result = run_tool(tmp_path / name)
    assert result.returncode == 1 and cause in result.stderr and name in result.stderr


REASONING_SUFFIX = "\nPlease reason step by step, and put your final answer within \\boxed{}."
HUMANEVAL_PREFIX = (
    "Write a solution to the following problem and make sure that it passes the tests:\n"
)
PROMPT_BUILDERS = {
    "gsm8k": lambda row: make_prompt(row["question"] + REASONING_SUFFIX),
    "math500": lambda row: make_prompt(row["problem"] + REASONING_SUFFIX),
    "humaneval": lambda row: make_prompt(f"{HUMANEVAL_PREFIX}```python\n{row['prompt']}\n```"),
    "mbpp": lambda row: make_prompt(row["prompt"]),
    "mt-bench": lambda row: make_prompt(*row["turns"]),
}


def check_download(name, served, rows, cache):
    random.Random(42).shuffle(rows)
    with Peer(files={f"/{name}.jsonl": served}) as mirror:
        env = {"GALLOP_DATASET_MIRROR": mirror.url, "XDG_CACHE_HOME": str(cache)}
        assert read_prompts(name, env) == [PROMPT_BUILDERS[name](row) for row in rows]
        mirror.calls.clear()
        assert len(read_prompts(name, env)) == len(rows) and not mirror.calls


@pytest.mark.parametrize("name", ["gsm8k", "humaneval", "mt-bench"])
def test_public_datasets_match_the_authors_templates_and_order(tmp_path, name):
    data = get_public_path(f"prompts/{name}.jsonl").read_bytes()
    rows = [json.loads(line) for line in data.splitlines()]
    check_download(name, gzip.compress(data) if name == "humaneval" else data, rows, tmp_path)


def test_math500_reads_problems(tmp_path):
    rows = [{"problem": f"p{i}", "solution": "s"} for i in range(2000)]
    check_download("math500", "\n".join(map(json.dumps, rows)).encode(), rows, tmp_path)


def test_mbpp_keeps_only_its_test_split(tmp_path):
    rows = [{"task_id": i, "prompt": f"p{i}"} for i in range(1, 975)]
    check_download("mbpp", json.dumps(rows).encode(), rows[10:510], tmp_path)


def test_invalid_download_is_not_cached(tmp_path):
    with Peer(files={"/gsm8k.jsonl": b"<html>Sign in</html>"}) as mirror:
        env = {"GALLOP_DATASET_MIRROR": mirror.url, "XDG_CACHE_HOME": str(tmp_path)}
        assert run_tool("gsm8k", env).returncode == 1
        assert "cannot download mbpp" in run_tool("mbpp", env).stderr
        mirror.files["/gsm8k.jsonl"] = b'{"question": "q"}'
        assert read_prompts("gsm8k", env) == [make_prompt("q" + REASONING_SUFFIX)]
