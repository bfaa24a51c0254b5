"""Each family gives transformers' logprobs, on seeded checkpoints with unaligned shapes."""

import json
import math
import subprocess

import pytest
from checkpoints import (
    add_module_prefix,
    make_quantization_config,
    quantize_fp8,
    read_safetensors,
    write_model_directory,
)
from harness import GALLOP, get_public_path, serve
from seeded import (
    DEVICES,
    VOCAB_SIZE,
    assert_logprobs_match,
    create_seeded_model,
    generate,
    get_program_and_flags,
    make_prompt,
    measure_logprob_errors,
    save_gguf,
    save_model,
    torch,
    transformers,
)

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
SCALED_ROPE = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED_ROPE | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN2 = {k: v for k, v in SHAPE.items() if k != "head_dim"} | {"hidden_size": 192}
HYBRID = SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID_MOE = {k: v for k, v in HYBRID.items() if k != "intermediate_size"} | EXPERTS
HYBRID_MOE |= {
    "shared_expert_intermediate_size": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
}
MROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}

FAMILIES = {
    "qwen3": ("qwen3", SHAPE | {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", SHAPE | {"rope_parameters": YARN}),
    "llama3": ("llama", SHAPE | {"rope_parameters": LLAMA3, "rms_norm_eps": 1e-3}),
    "llama-linear": ("llama", SHAPE | {"rope_parameters": LINEAR}),
    "qwen2": ("qwen2", QWEN2),
    "qwen2-yarn": (
        "qwen2",
        QWEN2 | {"rope_parameters": YARN | {"attention_factor": 0.9, "beta_fast": 4.0}},
    ),
    "qwen3-moe": ("qwen3_moe", SHAPE | EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        SHAPE
        | EXPERTS
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe-yarn": ("qwen3_5_moe_text", HYBRID_MOE | {"rope_parameters": YARN | MROPE}),
}
GGUF_NAMES = {
    "qwen2": "qwen2",
    "qwen3-moe": "qwen3moe",
    "qwen3.5": "qwen35",
    "qwen3.5-moe-yarn": "qwen35moe",
}


def create_model(family, dtype=torch.bfloat16):
    model_type, settings = FAMILIES[family]
    return create_seeded_model(transformers.AutoConfig.for_model(model_type, **settings), dtype)


def edit_config(directory, change):
    config = json.loads((directory / "config.json").read_text())
    change(config)
    (directory / "config.json").write_text(json.dumps(config))


def serve_on(device, *args):
    program, flags = get_program_and_flags(device)
    return serve(*args, *flags, program=program)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match(family, device, tmp_path):
    model = create_model(family)
    with serve_on(device, save_model(model, tmp_path)) as server:
        assert_logprobs_match(server, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sharded_checkpoints_of_other_types_match(dtype, tmp_path):
    model = create_model("qwen2", dtype)
    save_model(model, tmp_path, dtype, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", GGUF_NAMES)
def test_gguf_conversions_match(family, device, tmp_path):
    model = create_model(family)
    with serve_on(device, save_gguf(model, tmp_path / "m.gguf", GGUF_NAMES[family])) as server:
        assert_logprobs_match(server, model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-moe-yarn"])
def test_fp8_checkpoints_match_their_own_values(family, device, tmp_path):
    """Only activations differ from transformers', and may be int8: four times as coarse as BF16."""
    reference, quantized = (
        save_model(create_model(family), tmp_path / "exact"),
        save_model(create_model(family), tmp_path / "fp8"),
    )
    config = json.loads((reference / "config.json").read_text())
    values = read_safetensors(reference / "model.safetensors")
    stored = dict(values)
    for name in [
        name for name in values if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight"))
    ]:
        tensors, values[name] = quantize_fp8(values[name])
        stored |= add_module_prefix(name.removesuffix(".weight"), tensors)
    write_model_directory(reference, config, values)
    write_model_directory(
        quantized, config | {"quantization_config": make_quantization_config("fp8")}, stored
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    with serve_on(device, quantized) as server:
        gallop_errors, bf16_errors = measure_logprob_errors(server, model)
    assert gallop_errors.median() <= 4 * bf16_errors.median()


def test_yarn_in_the_model_cards_rope_scaling_format_matches(tmp_path):
    model = create_model("qwen3-yarn")

    def convert_to_transformers_4(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = scaling.pop("rope_theta")
        config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}
        config["max_position_embeddings"] = 64

    edit_config(save_model(model, tmp_path), convert_to_transformers_4)
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model, prompt_length=300)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3.5", {"output_gate_type": "swish"}),
        ("qwen3.5", {"output_gate_type": "silu"}),
        ("qwen3-moe", {"shared_expert_intermediate_size": 0, "use_qk_norm": True}),
    ],
)
def test_keys_of_published_configs_leave_the_logprobs_unchanged(family, change, tmp_path):
    model = create_model(family)
    edit_config(save_model(model, tmp_path), lambda config: config.update(change))
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model)


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3-moe", "qwen2", "llama3", "qwen3.5", "qwen3.5-moe-yarn"]
)
def test_an_absent_head_dim_has_transformers_default(family, tmp_path):
    model_type, settings = FAMILIES[family]
    settings = {key: value for key, value in settings.items() if key != "head_dim"}
    settings["hidden_size"] = 64 * settings["num_attention_heads"]
    model = create_seeded_model(transformers.AutoConfig.for_model(model_type, **settings))
    edit_config(save_model(model, tmp_path), lambda config: config.pop("head_dim", None))
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model)


def test_yarn_with_a_null_factor_matches(tmp_path):
    rope = YARN | {"factor": None}
    model = create_seeded_model(transformers.Qwen3Config(**SHAPE, rope_parameters=rope))
    with serve_on("cpu", save_model(model, tmp_path)) as server:
        assert_logprobs_match(server, model)


def test_gguf_yarn_attn_factor_is_ignored_and_logged(tmp_path):
    model = create_model("qwen3-yarn")
    keys = {".rope.scaling.yarn_attn_factor": 0.5}
    with serve_on("cpu", save_gguf(model, tmp_path / "m.gguf", "qwen3", keys)) as server:
        assert_logprobs_match(server, model)
        assert "ignoring unknown keys: qwen3.rope.scaling.yarn_attn_factor" in server.read_log()


def test_yarn_with_mscale_and_mscale_all_dim_matches(tmp_path):
    rope = YARN | {"mscale": 0.5, "mscale_all_dim": 1.5}
    model = create_seeded_model(transformers.Qwen3Config(**SHAPE, rope_parameters=rope))
    with serve_on("cpu", save_model(model, tmp_path)) as server:
        assert_logprobs_match(server, model)


def test_yarn_attn_factor_multiplies_the_attention_factor(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B uses it to cancel YaRN's default of 1 + 0.1 ln(factor)."""
    settings = SHAPE | {"rope_parameters": YARN | {"attention_factor": 1.0}}
    model = create_seeded_model(transformers.Qwen3Config(**settings))
    rope = YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(YARN["factor"]))}
    edit_config(save_model(model, tmp_path), lambda config: config.update(rope_parameters=rope))
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model)


def test_gguf_with_a_zero_shared_expert_size_and_an_unknown_key_matches(tmp_path):
    model = create_model("qwen3-moe")
    keys = {".expert_shared_feed_forward_length": 0, ".attention.clamp_kqv": 8.0}
    with serve_on("cpu", save_gguf(model, tmp_path / "m.gguf", "qwen3moe", keys)) as server:
        assert_logprobs_match(server, model)
        assert server.read_log().count("ignoring unknown keys: qwen3moe.attention.clamp_kqv\n") == 1


def test_gguf_recurrent_layers_override_the_interval_and_include_mtp_blocks(tmp_path):
    types = ["linear_attention", "linear_attention", "full_attention"]
    model = create_seeded_model(transformers.Qwen3_5TextConfig(**HYBRID | {"layer_types": types}))
    keys = {
        ".block_count": 4,
        ".nextn_predict_layers": 1,
        ".attention.recurrent_layers": [True, True, False, False],
        ".attention.head_count_kv": [0, 0, 1, 1],
    }
    mtp = {"blk.3.nextn.enorm.weight": torch.ones(96).numpy()}
    with serve_on("cpu", save_gguf(model, tmp_path / "m.gguf", "qwen35", keys, mtp)) as server:
        assert_logprobs_match(server, model)


def test_the_comparison_detects_a_wrong_rope_factor(tmp_path):
    model = create_model("qwen3-yarn")
    edit_config(
        save_model(model, tmp_path), lambda config: config["rope_parameters"].update(factor=6.0)
    )
    with serve_on("cpu", tmp_path) as server, pytest.raises(AssertionError):
        assert_logprobs_match(server, model)


def test_the_text_model_of_a_vision_checkpoint_runs_and_rejects_images(tmp_path):
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 1,
        "out_hidden_size": 96,
    }
    config = transformers.Qwen3_5MoeConfig(text_config=HYBRID_MOE, vision_config=vision)
    model = create_seeded_model(config, auto=transformers.AutoModelForImageTextToText)
    stored = (save_model(model, tmp_path) / "model.safetensors").read_bytes()
    assert b"model.visual." in stored and b"model.language_model." in stored
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with serve_on("cpu", tmp_path) as server:
        assert_logprobs_match(server, model)
        body = {"messages": [{"role": "user", "content": [image]}]}
        status, reply = server.request("/v1/chat/completions", body)
    assert status == 400 and b"image" in reply


@pytest.mark.parametrize("family", ["qwen3-moe-sparse", "qwen3.5-moe-yarn"])
def test_pipeline_stages_are_bit_exact(family, tmp_path):
    save_model(create_model(family), tmp_path)
    replies = []
    for stage_count in (1, 3):
        with serve_on("cpu", tmp_path, "--pp", stage_count, "--threads", 1) as server:
            replies.append(
                generate(server, make_prompt(40), 8)["meta_info"]["output_token_logprobs"]
            )
    assert replies[0] == replies[1]


def test_fused_and_separate_experts_are_bit_exact(tmp_path):
    model = create_model("qwen3-moe")
    replies = []
    for name, is_fused in (("separate", False), ("fused", True)):
        directory = save_model(model, tmp_path / name, save_original_format=not is_fused)
        assert (b"gate_up_proj" in (directory / "model.safetensors").read_bytes()) == is_fused
        with serve_on("cpu", directory) as server:
            replies.append(
                generate(server, make_prompt(20), 8)["meta_info"]["output_token_logprobs"]
            )
    assert replies[0] == replies[1]


@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5"])
def test_eight_bit_weights_stay_close(family, tmp_path):
    """Rounding to 8 bits is four times as coarse as BF16, in weights and in activations."""
    model = create_model(family)
    with serve_on("cpu", save_model(model, tmp_path), "--quantize", "q8") as server:
        gallop_errors, bf16_errors = measure_logprob_errors(server, model)
    assert gallop_errors.median() <= 4 * 2**0.5 * bf16_errors.median()


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok must be"),
        ("qwen3-moe", {"moe_intermediate_size": 48}, "moe_intermediate_size"),
        ("qwen3-moe", {"mlp_only_layers": "all"}, "mlp_only_layers"),
        ("qwen3-moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid"'),
        ("qwen3.5", {"linear_key_head_dim": 64}, "linear_key_head_dim is 64"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3.5", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen3.5", {"layer_types": ["mamba"] * 3}, "layer_types[0]"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_config_that_cannot_run_is_rejected_by_name(family, change, cause, tmp_path):
    edit_config(save_model(create_model(family), tmp_path), lambda config: config.update(change))
    command = [GALLOP, "serve", tmp_path, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert cause in result.stderr


PUBLISHED = "Llama-3.1-8B Qwen2.5-7B-Instruct Qwen3-0.6B Qwen3-8B Qwen3-32B Qwen3-32B-FP8"
PUBLISHED += " Qwen3-30B-A3B Qwen3-30B-A3B-FP8 Qwen3.5-27B Qwen3.5-35B-A3B"


def test_plan_accepts_qwen3_coder():
    path = get_public_path("configs/Qwen3-Coder-480B-A35B.json")
    command = [GALLOP, "plan", path, "--device", "cpu", "--device-memory", "2048GiB", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["stages"][0]["weights_bytes"] == pytest.approx(2 * 480e9, rel=0.01)


@pytest.mark.parametrize("name", PUBLISHED.split())
def test_plan_counts_the_published_weights(name):
    """Vectors are float32, and FP8 has a float32 scale for 128 weights. The rest is padding."""
    path = get_public_path(f"configs/{name}.json")
    config = transformers.AutoConfig.from_pretrained(path).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expected = 0
    for key, value in model.named_parameters():
        is_vector = value.ndim == 1 or "conv1d" in key
        size = 4 if is_vector else 1 + 4 / 128 if "FP8" in name and "_proj" in key else 2
        expected += size * value.numel()
    for device in ("cpu", "cuda"):
        command = [GALLOP, "plan", path, "--device", device, "--device-memory", "80GiB", "--json"]
        stage = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
            "stages"
        ][0]
        assert expected <= stage["weights_bytes"] < 1.001 * expected
        assert (stage["state_bytes"] > 0) == ("3.5" in name)
