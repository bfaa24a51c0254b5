"""What a config alone says about quantization: each module's type, the size, and errors."""

import json
import math
import shutil

import numpy as np
import pytest
from checkpoints import (
    DEMO_CONFIG,
    get_tool_error,
    get_tool_output,
    plan_weights_bytes,
    read_tensor,
    write_model_directory,
)
from harness import DEMO, get_public_path, serve

INT4 = {"num_bits": 4, "group_size": 128}
FP8 = {"type": "float", "strategy": "channel"}
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
# Bits per weight on CUDA: a float32 scale per 128 columns, and NVFP4's byte per 16.
FP8_BITS, NVFP4_BITS = 8.25, 4.75


def make_compressed_config(*groups, **settings):
    """Each group is (weight arguments, targets)."""
    named = {f"group_{i}": {"weights": x, "targets": y} for i, (x, y) in enumerate(groups)}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return {"quantization_config": config | {"config_groups": named} | settings}


def assert_module_types(directory, expected):
    types = get_tool_output(
        "shapes", directory, *(f"{module}.weight:256:256" for module in expected)
    )
    assert dict(zip(expected, types.decode().split(), strict=True)) == expected


def test_ignore_precedes_names_then_patterns_then_classes(tmp_path):
    groups = (INT4, ["Linear"]), (FP8, [r"re:.*attn\."]), (NVFP4, ["a.attn.v_proj", "re:mlp"])
    write_model_directory(
        tmp_path, make_compressed_config(*groups, ignore=["lm_head", "re:.*k_proj$"])
    )
    expected = {"a.mlp.up_proj": "INT4", "a.attn.q_proj": "FP8", "a.attn.v_proj": "NVFP4_PLANAR"}
    unquantized = ["a.attn.k_proj", "lm_head", "model.embed_tokens", "a.mlp.gate"]
    assert_module_types(tmp_path, expected | dict.fromkeys(unquantized, "BF16"))


def test_hf_quant_config_alone_states_the_quantization(tmp_path):
    write_model_directory(tmp_path, DEMO_CONFIG)
    bf16_bytes = plan_weights_bytes(tmp_path)
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "a.1", "mtp*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    expected = dict.fromkeys(["lm_head", "a.1.up_proj", "mtp.fc"], "BF16")
    assert_module_types(tmp_path, expected | {"a.10.up_proj": "NVFP4_PLANAR"})
    head_count = DEMO_CONFIG["num_attention_heads"] + DEMO_CONFIG["num_key_value_heads"]
    row_count = 2 * head_count * DEMO_CONFIG["head_dim"] + 3 * DEMO_CONFIG["intermediate_size"]
    weight_count = DEMO_CONFIG["num_hidden_layers"] * row_count * DEMO_CONFIG["hidden_size"]
    assert plan_weights_bytes(tmp_path) == bf16_bytes - weight_count * (16 - NVFP4_BITS) / 8


@pytest.mark.parametrize("name", ["Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4"])
def test_published_modelopt_configs_are_planned_at_their_size(tmp_path, name):
    path = get_public_path(f"configs/{name}.json")
    config = json.loads(path.read_text())
    layers, text = config.pop("quantization_config")["quantized_layers"], config["text_config"]
    q_size = text["num_attention_heads"] * text["head_dim"]
    kv_size = text["num_key_value_heads"] * text["head_dim"]
    value_size = 128 * text["linear_num_value_heads"]
    mlp_size = text.get("shared_expert_intermediate_size") or text["intermediate_size"]
    widths = {"q_proj": 2 * q_size, "k_proj": kv_size, "v_proj": kv_size, "o_proj": q_size}
    widths |= {"in_proj_qkv": 256 * text["linear_num_key_heads"] + value_size}
    widths |= {"in_proj_z": value_size, "out_proj": value_size, "lm_head": text["vocab_size"]}
    widths |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], mlp_size)
    widths["experts"] = 3 * text.get("num_experts", 0) * text.get("moe_intermediate_size", 0)
    saved_bits = text["hidden_size"] * sum(
        widths[module.split(".")[-1]]
        * (16 - (FP8_BITS if x["quant_algo"] == "FP8" else NVFP4_BITS))
        for module, x in layers.items()
    )
    bf16_bytes = plan_weights_bytes(write_model_directory(tmp_path, config))
    assert plan_weights_bytes(path) == bf16_bytes - saved_bits / 8


@pytest.mark.parametrize(
    "config, message",
    [
        (make_compressed_config((INT4 | {"num_bits": 3}, [])), "num_bits is 3"),
        (make_compressed_config((INT4 | {"actorder": "group"}, [])), "actorder is group"),
        (make_compressed_config((INT4 | {"group_size": 48}, [])), "group_size is 48"),
        (make_compressed_config((NVFP4 | {"symmetric": False}, [])), "symmetric is false"),
        (make_compressed_config((INT4 | {"strategy": "token"}, [])), "strategy is token"),
        (make_compressed_config((INT4, ["re:("])), "the pattern re:( is invalid"),
        (make_compressed_config((INT4, []), format="marlin-24"), "format is marlin-24"),
        (make_compressed_config(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (make_compressed_config(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo is NVFP4_AWQ"),
    ],
)
def test_other_schemes_are_rejected_from_the_config(tmp_path, config, message):
    assert message in get_tool_error("shapes", write_model_directory(tmp_path, config))


@pytest.mark.parametrize("weights", [INT4, {}, FP8, NVFP4, NVFP4 | {"group_size": 32}])
def test_random_weights_have_the_planned_size_and_unit_rows(tmp_path, weights):
    directory = shutil.copytree(DEMO / "target", tmp_path / "model")
    write_model_directory(directory, DEMO_CONFIG | make_compressed_config((weights, ["Linear"])))
    (directory / "model.safetensors").unlink()
    values = read_tensor(directory, "up_proj.weight", (64, 1024), mode="random")[1]
    assert np.abs(np.log2(np.linalg.norm(values, axis=1))).max() < 0.6  # e8m0 rounds by up to 0.5.
    with serve(directory, "--random-weights", "--device=cpu") as server:
        body = {
            "input_ids": [1, 2],
            "return_logprob": True,
            "sampling_params": {"max_new_tokens": 1},
        }
        assert math.isfinite(
            server.json("/generate", body)["meta_info"]["output_token_logprobs"][0][0]
        )
        loaded_bytes = server.json("/server_info")["stages"][0]["weights_bytes"]
    assert loaded_bytes == plan_weights_bytes(directory, "--device=cpu")


@pytest.mark.parametrize("settings", [{"static_groups": True}, {"group_size": -1}])
def test_desc_act_is_accepted_if_it_keeps_groups_contiguous(tmp_path, settings):
    config = {"quant_method": "gptq", "desc_act": True} | settings
    write_model_directory(tmp_path, {"quantization_config": config})
    assert_module_types(tmp_path, {"a.up_proj": "GPTQ"})
