"""The tokenizer produces the same ids as Hugging Face's `tokenizers`."""

import json
import random
import subprocess

import pytest
from chats import write_tokenizer_gguf
from harness import DEMO, SMOLLM2, download_model, get_public_path, get_tool_path
from tokenizers import Tokenizer

PARSE_SPECIAL, ADD_SPECIAL = 1, 2
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
QWEN35_SPLIT = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"


def load_demo():
    return json.loads((DEMO / "target" / "tokenizer.json").read_text())


def load_qwen3():
    return json.loads(get_public_path("qwen3-tokenizer/tokenizer.json").read_text())


def load_smollm2():
    return json.loads((download_model(SMOLLM2) / "tokenizer.json").read_text())


def set_split_pattern(spec, middle):
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = (
        f"{CONTRACTIONS}|{middle}|{SPACES}"
    )
    return spec


def make_qwen35_spec():
    return set_split_pattern(load_qwen3(), QWEN35_SPLIT)


def make_llama3_spec():
    spec = set_split_pattern(load_demo(), LLAMA3_SPLIT)
    spec["normalizer"] = None
    # Without its later merges, many words are a single token only through ignore_merges.
    spec["model"].update(ignore_merges=True, merges=spec["model"]["merges"][:100])
    bos = {"id": "<|endoftext|>", "ids": [720], "tokens": ["<|endoftext|>"]}
    template = spec["post_processor"]
    template["single"].insert(0, {"SpecialToken": {"id": bos["id"], "type_id": 0}})
    template["special_tokens"] = {bos["id"]: bos}
    spec["post_processor"] = {"type": "Sequence", "processors": [spec["decoder"], template]}
    return spec


def make_added_token_spec():
    spec = load_demo()
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    for content, flags in [
        ("[L]", ["lstrip"]),
        ("[R]", ["rstrip", "special"]),
        ("[LR]", ["lstrip", "rstrip"]),
        ("quokka", ["single_word"]),
        ("\u1e69\u4e2d", ["normalized"]),
        ("[L]ong", []),
        ("x[L", ["normalized"]),
    ]:
        token = {"id": spec["added_tokens"][-1]["id"] + 1, "content": content}
        spec["added_tokens"].append(token | plain | dict.fromkeys(flags, True))
    return spec


SPECS = [
    load_demo,
    load_qwen3,
    load_smollm2,
    make_qwen35_spec,
    make_llama3_spec,
    make_added_token_spec,
]


@pytest.fixture(scope="module", params=SPECS)
def path(request, tmp_path_factory):
    spec = request.param() | {"truncation": None, "padding": None}
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(json.dumps(spec, ensure_ascii=request.param is load_demo))
    return path


@pytest.fixture(scope="module")
def reference(path):
    return Tokenizer.from_file(str(path))


def run_tokenizer(path, mode, texts=()):
    framed = b"".join(b"%d\n%s" % (len(text), text) for text in texts)
    return subprocess.run(
        [get_tool_path("tokenize"), path, str(mode)], input=framed, capture_output=True
    )


def assert_same_ids(path, reference, texts, flags=PARSE_SPECIAL):
    result = run_tokenizer(path, flags, [text.encode() for text in texts])
    assert result.returncode == 0, result.stderr
    reference.encode_special_tokens = not flags & PARSE_SPECIAL
    expected = reference.encode_batch_fast(texts, add_special_tokens=bool(flags & ADD_SPECIAL))
    for text, line, encoding in zip(texts, result.stdout.splitlines(), expected, strict=True):
        assert list(map(int, line.split())) == encoding.ids, ascii(text[:300])


# Latin, marks, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, Jamo, spaces and punctuation,
# number forms, kana, Han, Hangul, compatibility Han, full-width forms, emoji.
RANGES = [
    (0x00, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x370, 0x3FF), (0x400, 0x4FF), (0x591, 0x5EA),
    (0x600, 0x6FF), (0x900, 0x97F), (0xE01, 0xE5B), (0x1100, 0x11FF), (0x2000, 0x206F),
    (0x2100, 0x218B), (0x3041, 0x30FF), (0x4E00, 0x4FFF), (0xAC00, 0xAC80), (0xF900, 0xFA6D),
    (0xFF01, 0xFF9F), (0x1F600, 0x1F64F),
]  # fmt: skip
FRAGMENTS = [
    " ", "  ", "\n", "\r\n", "\n\n ", "\t", "'s", "'LL", "'\u017f", "12345", " the", " story",
    "\u180e", "\x85", "\u3000", "\ufeff", "\0", "e\u0301", "s\u0323\u0307\u4e2d", "\uac00\u11a7",
    "<|im_end|>", "<|im_", "<think>", "<|endoftext|>", ">\u0338", "[L]", "[R]", "[LR]", "ong",
    "quokka", "x", "_",
]  # fmt: skip


def make_mixed_text(rng):
    parts = []
    for _ in range(rng.randrange(30)):
        low, high = rng.choice(RANGES)
        letters = "".join(chr(rng.randint(low, high)) for _ in range(rng.randrange(1, 6)))
        parts.append(rng.choice([letters, rng.choice(FRAGMENTS)]))
    return "".join(parts)


@pytest.mark.parametrize("flags", [0, PARSE_SPECIAL | ADD_SPECIAL])
def test_mixed_scripts(path, reference, flags):
    rng = random.Random(flags)
    assert_same_ids(path, reference, [make_mixed_text(rng) for _ in range(1000)], flags)


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (load_demo, "qwen2"),
        (load_smollm2, "smollm"),
        (make_qwen35_spec, "qwen35"),
        (make_llama3_spec, "llama-bpe"),
    ],
)
def test_gguf_ids_match_the_source_tokenizer(tmp_path, make, family):
    spec = make() | {"truncation": None, "padding": None}
    path = write_tokenizer_gguf(tmp_path / "t.gguf", spec, {"tokenizer.ggml.pre": family})
    rng = random.Random(family)
    texts = [make_mixed_text(rng) for _ in range(500)]
    assert_same_ids(path, Tokenizer.from_str(json.dumps(spec)), texts, PARSE_SPECIAL | ADD_SPECIAL)


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.model"])
def test_unknown_gguf_tokenizer_is_rejected_by_name(tmp_path, key):
    path = write_tokenizer_gguf(tmp_path / "t.gguf", load_demo(), {key: "other"})
    assert f'{key} "other"' in run_tokenizer(path, 0).stderr.decode()


def test_public_prompts(path, reference):
    texts = []
    for file in sorted(get_public_path("prompts").glob("*.jsonl")):
        for line in file.read_text().splitlines():
            for field in json.loads(line).values():
                texts += map(str, field) if isinstance(field, list) else [str(field)]
    assert len(texts) > 3000
    assert_same_ids(path, reference, texts)


def test_long_runs(path, reference):
    runs = ["a", " ", "\n", " \n", "7", "\u4e2d", "\u0301\u0323", "<", "<|im_end|"]
    assert_same_ids(path, reference, [run * (20000 // len(run)) + "x" for run in runs])


def test_pieces_decode_as_the_reference_does(path, reference):
    lines = run_tokenizer(path, "pieces").stdout.decode().split("\n")[:-1]
    assert len(lines) == reference.get_vocab_size()
    added = reference.get_added_tokens_decoder()
    decoded = reference.decode_batch([[id] for id in range(len(lines))], skip_special_tokens=False)
    for id, line in enumerate(lines):
        piece, _, special = line.partition(" ")
        assert bytes.fromhex(piece).decode(errors="replace") == decoded[id]
        assert bool(special) == (id in added and added[id].special)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"normalizer": {"type": "NFKC"}}, 'normalizer "NFKC"'),
        ({"pre_tokenizer": {"type": "Metaspace"}}, 'pre_tokenizer "Metaspace"'),
        ({"pre_tokenizer": None}, "no ByteLevel"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"model": {"type": "Unigram", "vocab": []}}, 'model "Unigram"'),
        ({"model": {"byte_fallback": True}}, "byte_fallback"),
        ({"model": {"vocab": {"a": "b"}}}, "model.vocab"),
        ({"model": {"vocab": {"a": 1 << 40}}}, "exceeds the limit"),
        ({"model": {"vocab": {"a": 0}, "merges": [["a", "b"]]}}, "merge 0"),
    ],
)
def test_unsupported_component_is_rejected_by_name(tmp_path, change, expected_message):
    (tmp_path / "t.json").write_text(json.dumps(load_demo() | change))
    result = run_tokenizer(tmp_path / "t.json", 0)
    assert result.returncode == 1
    assert expected_message in result.stderr.decode() and "t.json" in result.stderr.decode()


def test_truncated_file_is_rejected_and_bom_and_crlf_are_accepted(tmp_path):
    clean, saved = DEMO / "target" / "tokenizer.json", tmp_path / "t.json"
    saved.write_bytes(clean.read_bytes()[:20000])
    assert b"invalid JSON" in run_tokenizer(saved, 0).stderr
    saved.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        run_tokenizer(saved, 0, [b"Tell me a story"]).stdout
        == run_tokenizer(clean, 0, [b"Tell me a story"]).stdout
    )


def test_invalid_utf8_is_rejected():
    assert (
        b"not UTF-8 at byte 2"
        in run_tokenizer(DEMO / "target" / "tokenizer.json", 0, [b"ab\xff"]).stderr
    )
