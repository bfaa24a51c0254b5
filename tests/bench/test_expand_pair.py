"""The demo pair embedded in a larger shape, against transformers' record of the demo pair."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from harness import ROOT, load_golden_cases, serve

SHAPE = {"model_type": "qwen3", "max_position_embeddings": 4096, "head_dim": 128}
SHAPE |= {"hidden_size": 512, "intermediate_size": 320, "num_hidden_layers": 6}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 8192}
SHAPE |= {"tie_word_embeddings": True}
# Neither the 6 copies of the residual stream nor the 5 query heads per KV head are a power of two.
UNEVEN_SHAPE = SHAPE | {"hidden_size": 768, "num_attention_heads": 10, "num_key_value_heads": 2}
UNEVEN_SHAPE |= {"num_hidden_layers": 5, "vocab_size": 1024, "tie_word_embeddings": False}
UNEVEN_DRAFT = UNEVEN_SHAPE | {"num_hidden_layers": 3, "head_dim": 64, "num_attention_heads": 8}
UNEVEN_DRAFT |= {"dflash_config": {"target_layer_ids": [0, 2, 3]}}


def run_script(directory, shape, draft_shape=None):
    (directory / "target.json").write_text(json.dumps(shape))
    command = [sys.executable, ROOT / "bench" / "scripts" / "expand_pair.py", "target.json", "pair"]
    if draft_shape:
        (directory / "draft.json").write_text(json.dumps(draft_shape))
        command += ["--draft", "draft.json"]
    return subprocess.run([*command, "--gguf"], cwd=directory, capture_output=True, text=True)


def create_pair(directory, *shapes):
    result = run_script(directory, *shapes)
    assert result.returncode == 0, result.stderr
    return directory / "pair"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return create_pair(tmp_path_factory.mktemp("tied"), SHAPE)


@pytest.fixture(scope="module")
def uneven_pair(tmp_path_factory):
    return create_pair(tmp_path_factory.mktemp("uneven"), UNEVEN_SHAPE, UNEVEN_DRAFT)


def generate_golden_cases(cases, directory, suffix, *options):
    """Checks tokens and logprobs against the record, and returns the total round count."""
    request = {"input_ids": [case["prompt_ids"] for case in cases], "return_logprob": True}
    request["sampling_params"] = [
        {"temperature": 0, "max_new_tokens": case["max_new_tokens"]} for case in cases
    ]
    models = [directory / f"target{suffix}", "--draft", directory / f"dflash{suffix}"]
    with serve(*models, *options) as server:
        replies = server.json("/generate", request)
    assert [reply["output_ids"] for reply in replies] == [case["output_ids"] for case in cases]
    actual = [row[0] for reply in replies for row in reply["meta_info"]["output_token_logprobs"]]
    expected = [top[0][1] for case in cases for top in case["top5"]]
    # The record omits cases whose top two logprobs are within 0.06, the bound on BF16 rounding.
    np.testing.assert_allclose(actual, expected, atol=0.06)
    return sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


@pytest.mark.parametrize(
    "name, suffix, case_stride", [("pair", "", 1), ("pair", ".gguf", 4), ("uneven_pair", "", 4)]
)
def test_chain_gives_the_recorded_tokens_and_accept_length(request, name, suffix, case_stride):
    directory, cases = request.getfixturevalue(name), load_golden_cases()[::case_stride]
    expected = sum(len(case["drafts"]["dflash"]["tokens_per_round"]) for case in cases)
    # Rounding can flip a near tie in the draft, which adds or removes a round.
    round_count = generate_golden_cases(cases, directory, suffix, "--speculate", "chain")
    assert round_count == pytest.approx(expected, abs=2)


def test_tree_from_the_quantized_draft_accepts_as_the_demo_pair_does(pair):
    """tests/engine/test_golden.c holds the demo pair to this float32 count and tolerance."""
    round_count = generate_golden_cases(
        load_golden_cases(), pair, "", "--speculate", "tree", "--tree-nodes", 16
    )
    assert round_count == pytest.approx(218, rel=0.03)


def test_rows_have_the_dynamic_range_of_trained_weights(pair):
    """A 12-bit packing holds 8 values of the upper 7 exponent bits per row, and patches the rest.

    SmolLM2-135M-Instruct needs a patch for 1.4e-4 of its weights.
    """
    for name in "target.gguf", "dflash.gguf":
        for tensor in gguf.GGUFReader(pair / name).tensors:
            if len(tensor.shape) == 2:
                exponents = (tensor.data.view(np.uint16) >> 8 & 0x7F).astype(int)
                needs_patch = exponents < exponents.max(1, keepdims=True) - 7
                assert exponents.max(1).all() and needs_patch.mean() < 1e-3, tensor.name


@pytest.mark.parametrize(
    "overrides, draft_shape, message",
    [
        ({"model_type": "llama"}, None, "model_type must be"),
        ({"hidden_size": 576}, None, "hidden_size is 576"),
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, None, "num_attention_heads must"),
        ({"num_hidden_layers": 5}, None, "target_layer_ids are [1]"),
        ({}, UNEVEN_DRAFT, "hidden_size is 768, the target's 512"),
    ],
)
def test_unsupported_shape_is_rejected_by_name(tmp_path, overrides, draft_shape, message):
    result = run_script(tmp_path, SHAPE | overrides, draft_shape)
    assert result.returncode == 1 and message in result.stderr
    assert not (tmp_path / "pair").exists()


def test_existing_files_are_not_overwritten(tmp_path):
    (tmp_path / "pair").mkdir()
    (tmp_path / "pair" / "target.gguf").write_text("user data")
    assert "is not empty" in run_script(tmp_path, SHAPE).stderr
    assert (tmp_path / "pair" / "target.gguf").read_text() == "user data"
