"""Config keys that gallop implements, rejects or ignores, and the config formats of a draft."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import read_safetensors
from harness import DEMO, get_public_path, load_golden_cases, run_failing_command, serve
from safetensors.numpy import save_file

LLAMA = {"architectures": ["LlamaForCausalLM"]}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}


def read_config(name):
    return json.loads((DEMO / name / "config.json").read_text())


def copy_with_config(tmp_path, name, **changes):
    directory = shutil.copytree(DEMO / name, tmp_path / name)
    (directory / "config.json").write_text(json.dumps(read_config(name) | changes))
    return directory


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        ({"is_causal": False}, "is_causal is false; gallop implements only true"),
        ({"v_head_dim": 32}, "v_head_dim is 32"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        (SLIDING | {"max_window_layers": 3}, "sliding_window is 8"),
        (
            LLAMA | {"layer_types": None, "sliding_window": 8, "use_sliding_window": None},
            "window is 8",
        ),
        (LLAMA | {"logit_scale": 0.5}, "logit_scale is 0.5"),
        (LLAMA | {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "extrapolation_factor": 2}}, "extrapolation_factor"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "rope_scaling.factor is missing"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor is missing"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_config_is_rejected_by_name(tmp_path, changes, cause):
    message = run_failing_command(
        "serve", copy_with_config(tmp_path, "target", **changes), "--port=0"
    )
    assert cause in message
    assert "config.json" in message


def test_keys_that_no_reference_reads_are_ignored_and_logged_once(tmp_path):
    """logit_scale is read for Llama, but not for Qwen3."""
    unread = {"unsloth_fixed": True, "use_qk_norm": True, "logit_scale": 0.5}
    rope = read_config("target")["rope_parameters"] | {"finetuned": True}
    target = copy_with_config(tmp_path, "target", **unread, rope_parameters=rope, _name_or_path="x")
    draft = copy_with_config(tmp_path, "dflash", trainer_head_count=3)
    with serve(target, "--draft", draft, "--pp=2", "--threads=1") as server:
        check_golden_outputs(server, load_golden_cases()[:1])
        lines = [line for line in server.read_log().splitlines() if "ignoring" in line]
    assert lines == [
        f"gallop: {target}/config.json: ignoring unknown keys: "
        "unsloth_fixed, use_qk_norm, logit_scale, rope_parameters.finetuned",
        f"gallop: {draft}/config.json: ignoring unknown keys: trainer_head_count",
    ]


def test_a_window_that_no_layer_uses_is_accepted(tmp_path):
    with serve(copy_with_config(tmp_path, "target", **SLIDING, max_window_layers=4)) as server:
        check_golden_outputs(server, load_golden_cases()[:1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3, "layer_types": None}, "model.layers.3."),
        ({"num_hidden_layers": 5, "layer_types": None}, "model.layers.4."),
        ({"intermediate_size": 512}, "mlp.gate_proj.weight"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
    ],
)
def test_an_unknown_or_missing_tensor_or_wrong_shape_is_named(tmp_path, changes, cause):
    assert cause in run_failing_command(
        "serve", copy_with_config(tmp_path, "target", **changes), "--port=0"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DSparkDraftModel"]}, "DSparkDraftModel"),
        ({"dflash_config": {"mask_token_id": 767, "markov_rank": 8}}, "markov_rank"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 767, "target_layer_ids": [0, 9]}}, "layer 9"),
        ({"dflash_config": {"mask_token_id": 767, "new_flag": False}}, "dflash_config.new_flag"),
        ({"dflash_config": {"attention_mode": "mla"}}, 'attention_mode is "mla"'),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"target_hidden_size": 256}, "target_hidden_size is 256"),
        ({"num_target_layers": 36}, "36 layers"),
        ({"vocab_size": 1024}, "made for this model"),
    ],
)
def test_draft_is_rejected_by_name(tmp_path, changes, cause):
    draft = copy_with_config(tmp_path, "dflash", **changes)
    assert cause in run_failing_command("serve", DEMO / "target", "--draft", draft, "--port=0")


def test_swapped_draft_and_target_are_rejected():
    assert "--draft" in run_failing_command("serve", DEMO / "dflash", "--port=0")
    assert "Qwen3ForCausalLM" in run_failing_command(
        "serve", "--draft", DEMO / "target", "--port=0"
    )


def test_a_published_dflash_variant_is_rejected():
    draft = get_public_path("configs/MiMo-V2.5-Pro-FP4-DFlash.json")
    assert "backbone_rotary_base" in run_failing_command(
        "serve", "--draft", draft, "--random-weights", "--port=0"
    )


def check_golden_outputs(server, cases):
    options = {"temperature": 0, "max_new_tokens": 96}
    request = {"input_ids": [case["prompt_ids"] for case in cases], "sampling_params": options}
    replies = server.json("/generate", request)
    assert [reply["output_ids"] for reply in replies] == [case["output_ids"] for case in cases]
    return [reply["meta_info"]["spec_verify_ct"] for reply in replies]


def test_keys_of_a_config_saved_in_full_change_nothing(tmp_path):
    full = {"pruned_heads": {}, "hidden_dropout": 0.1, "resid_pdrop": 0.0}
    with serve(copy_with_config(tmp_path, "target", **full)) as server:
        check_golden_outputs(server, load_golden_cases()[:1])


def test_a_stored_lm_head_overrides_tying_if_one_row_differs(tmp_path):
    case = load_golden_cases()[0]
    directory = copy_with_config(tmp_path, "target")
    tensors = read_safetensors(directory / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].copy()
    head[-1] = 2 * head[case["output_ids"][0]]
    save_file(tensors | {"lm_head.weight": head}, directory / "model.safetensors")
    options = {"temperature": 0, "max_new_tokens": 1}
    with serve(directory) as server:
        reply = server.json(
            "/generate", {"input_ids": case["prompt_ids"], "sampling_params": options}
        )
    assert reply["output_ids"] == [len(head) - 1]


def write_speculators_draft(directory, name, kept_tokens, **changes):
    layers = read_config(name)
    nested = layers.pop("dflash_config")
    config = {
        "architectures": ["DFlashSpeculator"],
        "speculators_model_type": "dflash",
        "speculators_config": {"algorithm": "dflash"},
        "block_size": layers.pop("block_size", nested.get("block_size")),
        "mask_token_id": nested["mask_token_id"],
        "aux_hidden_state_layer_ids": [layer + 1 for layer in nested["target_layer_ids"]],
        "draft_vocab_size": len(kept_tokens),
        "sample_from_anchor": False,
        "transformer_layer_config": layers,
    }
    table = read_safetensors(DEMO / "target" / "model.safetensors")["model.embed_tokens.weight"]
    tensors = read_safetensors(DEMO / name / "model.safetensors")
    tensors |= {"lm_head.weight": table[kept_tokens], "embed_tokens.weight": table}
    if kept_tokens != list(range(len(table))):
        tensors["d2t"] = np.array(kept_tokens) - np.arange(len(kept_tokens))
        tensors["t2d"] = np.isin(np.arange(len(table)), kept_tokens)
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.mark.parametrize("name", ["dflash", "dflash-sliding"])
@pytest.mark.parametrize("reduced", [False, True])
def test_speculators_format_matches_the_golden_round_count(tmp_path, name, reduced):
    cases = load_golden_cases()
    records = [case["drafts"][name] for case in cases]
    drafted = {token for record in records for block in record["blocks"] for token in block}
    draft = write_speculators_draft(
        tmp_path / "draft", name, sorted(drafted if reduced else range(768))
    )
    with serve(DEMO / "target", "--draft", draft, "--speculate=chain") as server:
        rounds = sum(check_golden_outputs(server, cases))
    assert rounds == pytest.approx(sum(len(r["tokens_per_round"]) for r in records), rel=0.03)


def test_a_permuted_lm_head_uses_the_targets_gumbel_noise(tmp_path):
    request = {
        "text": load_golden_cases()[0]["prompt"],
        "sampling_params": {
            "temperature": 1,
            "max_new_tokens": 64,
            "ignore_eos": True,
            "sampling_seed": 1,
            "n": 32,
        },
    }
    rounds = []
    for step in (1, -1):
        draft = write_speculators_draft(
            tmp_path / f"draft{step}", "dflash", list(range(768))[::step]
        )
        with serve(DEMO / "target", "--draft", draft, "--speculate=chain") as server:
            replies = server.json("/generate", request)
        rounds.append(sum(reply["meta_info"]["spec_verify_ct"] for reply in replies))
    assert rounds[1] == pytest.approx(rounds[0], rel=0.01)


def test_speculators_with_shifted_rows_is_rejected(tmp_path):
    draft = write_speculators_draft(
        tmp_path / "draft", "dflash", list(range(768)), sample_from_anchor=True
    )
    assert "sample_from_anchor" in run_failing_command("serve", "--draft", draft, "--port=0")


def write_current_export(directory, name, layer_changes=None, **changes):
    """As speculators saves a full-vocabulary draft: without embedding or head."""
    layers = read_config(name)
    nested = layers.pop("dflash_config")
    layers.pop("is_causal", None)
    layers["rope_parameters"]["mrope_section"] = [11, 11, 10]
    config = {
        "speculators_model_type": "dflash2" if name == "dflash2" else "dflash",
        "block_size": layers.pop("block_size", nested.get("block_size")),
        "mask_token_id": nested["mask_token_id"],
        "aux_hidden_state_layer_ids": [layer + 1 for layer in nested["target_layer_ids"]],
        "draft_vocab_size": 768,
        "transformer_layer_config": {
            key: value
            for key, value in (layers | (layer_changes or {})).items()
            if value is not None
        },
    }
    shutil.copytree(DEMO / name, directory)
    (directory / "config.json").write_text(json.dumps(config | changes))
    return directory


def get_round_counts(draft):
    """The verification rounds of 32 seeded requests, which depend on the draft's logits."""
    options = {"temperature": 1.5, "max_new_tokens": 32, "ignore_eos": True}
    request = {
        "input_ids": [load_golden_cases()[0]["prompt_ids"]] * 32,
        "sampling_params": [options | {"sampling_seed": seed} for seed in range(32)],
    }
    with serve(DEMO / "target", "--draft", draft, "--speculate=chain", "--threads=1") as server:
        return tuple(
            reply["meta_info"]["spec_verify_ct"] for reply in server.json("/generate", request)
        )


def test_speculators_dflash2_matches_the_native_format(tmp_path):
    """All other DFlash2 settings of the demo draft are speculators' defaults."""
    draft = write_current_export(tmp_path / "draft", "dflash2", selector_rank=32)
    assert get_round_counts(draft) == get_round_counts(DEMO / "dflash2")


def test_the_keys_of_a_specforge_export_leave_the_draft_unchanged(tmp_path):
    nested = read_config("dflash2")["dflash_config"] | {
        "attention_mode": "gqa",
        "attention_sink_bias": False,
        "attention_value_scale": None,
        "mask_token": "<|MASK|>",
        "num_target_layers": None,
        "projector_type": None,
    }
    top_level = {"draft_vocab_size": 768, "rope_is_neox_style": True, "has_embed_tokens": False}
    draft = copy_with_config(tmp_path, "dflash2", dflash_config=nested, **top_level)
    assert get_round_counts(draft) == get_round_counts(DEMO / "dflash2")


def test_speculators_dflash2_with_a_reduced_vocabulary_is_rejected(tmp_path):
    draft = write_current_export(tmp_path / "draft", "dflash2", draft_vocab_size=512)
    assert "draft_vocab_size is 512" in run_failing_command("serve", "--draft", draft, "--port=0")


# Each mask, as changes to dflash-sliding's config: one sliding layer and one full layer.
MASKS = {
    "causal_window": {},
    "non_causal": {"is_causal": False},
    "all_causal": {"is_causal": True},
    "no_window": {"layer_types": ["full_attention"] * 2},
    "all_windows": {"layer_types": ["sliding_attention"] * 2, "is_causal": False},
}


@pytest.fixture(scope="module")
def rounds_by_mask(tmp_path_factory):
    rounds = {
        mask: get_round_counts(
            copy_with_config(tmp_path_factory.mktemp(mask), "dflash-sliding", **changes)
        )
        for mask, changes in MASKS.items()
    }
    assert len(set(rounds.values())) == len(MASKS), "the round counts must identify the mask"
    return rounds


@pytest.mark.parametrize(
    ("layer_changes", "changes", "expected_mask"),
    [
        ({}, {}, "causal_window"),
        ({}, {"sliding_window_non_causal": True}, "non_causal"),
        ({"is_causal": False}, {}, "non_causal"),
        ({"is_causal": True}, {"sliding_window_non_causal": True}, "all_causal"),
        # LlamaConfig keeps the window. Qwen3Config drops it, and the layer is then not causal.
        ({"use_sliding_window": None, "model_type": "llama"}, {}, "causal_window"),
        ({"use_sliding_window": None}, {}, "no_window"),
    ],
)
def test_speculators_draft_has_the_mask_of_that_library(
    tmp_path, rounds_by_mask, layer_changes, changes, expected_mask
):
    """The expected masks follow DFlashDraftModel._create_attention_mask in speculators."""
    draft = write_current_export(tmp_path / "draft", "dflash-sliding", layer_changes, **changes)
    assert get_round_counts(draft) == rounds_by_mask[expected_mask]


@pytest.mark.parametrize(
    ("nested", "changes", "expected_mask"),
    [
        ({"causal": False}, {}, "non_causal"),
        ({"causal": False}, {"is_causal": True}, "all_causal"),
        (
            {"use_swa": True, "swa_window_size": 24},
            {"layer_types": None, "use_sliding_window": False, "sliding_window": None},
            "all_windows",
        ),
    ],
)
def test_mask_keys_in_dflash_config_have_the_meaning_that_vllm_gives_them(
    tmp_path, rounds_by_mask, nested, changes, expected_mask
):
    nested = read_config("dflash-sliding")["dflash_config"] | nested
    draft = copy_with_config(tmp_path, "dflash-sliding", dflash_config=nested, **changes)
    assert get_round_counts(draft) == rounds_by_mask[expected_mask]


@pytest.mark.parametrize(
    ("model_type", "default_head_dim"), [(None, 128), ("qwen3", 128), ("llama", 32)]
)
def test_a_draft_without_head_dim_has_its_config_class_default(
    tmp_path, model_type, default_head_dim
):
    """The demo draft's head_dim is 64, so the error shows the default. None: the native format."""
    if model_type:
        changes = {"model_type": model_type, "head_dim": None, "v_head_dim": 64}
        draft = write_current_export(tmp_path / "draft", "dflash", changes)
    else:
        draft = copy_with_config(tmp_path, "dflash", head_dim=None, v_head_dim=64)
    message = run_failing_command("serve", "--draft", draft, "--port=0")
    assert f"head_dim ({default_head_dim})" in message
