"""Qwen3.8-27B and its DFlash2 draft: their config keys and their file layout."""

import json
import subprocess

import pytest
from checkpoints import write_model_directory
from harness import GALLOP, get_public_path, serve
from seeded import VOCAB_SIZE, add_tokenizer, generate, make_prompt, torch, transformers

dflash = pytest.importorskip("dflash.model")

WIDTHS = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 256}
TARGET_CONFIG = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "language_model_only": False,
    "tie_word_embeddings": False,
    "text_config": WIDTHS
    | {
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "max_position_embeddings": 512,
        "full_attention_interval": 4,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1},
}
DRAFT_CONFIG = WIDTHS | {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "num_target_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "layer_types": ["sliding_attention"] * 2,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "is_causal": False,
    "dflash_config": {
        "block_size": 8,
        "mask_token_id": VOCAB_SIZE - 1,
        "target_layer_ids": [0, 2],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}


def get_shapes(model_class, config):
    with torch.device("meta"):
        return {name: value.shape for name, value in model_class(config).state_dict().items()}


def get_mtp_shapes(target_shapes):
    """transformers has no MTP module. Its layer is a full-attention layer, as layer 3 is."""
    prefix = "model.language_model.layers.3."
    (hidden_size,) = target_shapes["model.language_model.norm.weight"]
    shapes = {
        "mtp.layers.0." + name.removeprefix(prefix): shape
        for name, shape in target_shapes.items()
        if name.startswith(prefix)
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{norm}.weight"] = (hidden_size,)
    return shapes | {"mtp.fc.weight": (hidden_size, 2 * hidden_size)}


def make_bf16_tensors(shapes):
    """Each is an overlapping view of one seeded buffer, so large shapes take no memory."""
    noise = 0.02 * torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))
    bits = noise.bfloat16().view(torch.uint16)
    return {
        name: bits.as_strided(shape, [7] * (len(shape) - 1) + [1], index).numpy()
        for index, (name, shape) in enumerate(shapes.items())
    }


def write_pair(directory, target_config, draft_config):
    """All tensors are BF16, A_log and dt_bias included. Returns (target, draft)."""
    config = transformers.Qwen3_5Config.from_dict(json.loads(json.dumps(target_config)))
    shapes = get_shapes(transformers.Qwen3_5ForConditionalGeneration, config)
    mtp_shapes = get_mtp_shapes(shapes)
    assert len(mtp_shapes) == 15 and any(name.startswith("model.visual.") for name in shapes)
    shards = make_bf16_tensors(shapes), make_bf16_tensors(mtp_shapes)
    target = write_model_directory(directory / "target", target_config, *shards)
    add_tokenizer(target)
    shapes = get_shapes(dflash.DFlash2DraftModel, transformers.Qwen3Config.from_dict(draft_config))
    shapes = {name.replace("codebook.weight", "codebook"): shape for name, shape in shapes.items()}
    return target, write_model_directory(
        directory / "draft", draft_config, make_bf16_tensors(shapes)
    )


def test_the_published_file_layout_serves_a_speculative_request(tmp_path):
    target, draft = write_pair(tmp_path, TARGET_CONFIG, DRAFT_CONFIG)
    replies = []
    for flags in (["--speculate=off"], ["--draft", draft], ["--draft", draft, "--speculate=chain"]):
        with serve(target, "--device=cpu", *flags) as server:
            replies.append(generate(server, make_prompt(20), 12)["meta_info"])
            assert "ignoring" not in server.read_log()
    for reply in replies[1:]:
        assert reply["output_token_logprobs"] == replies[0]["output_token_logprobs"]
    assert replies[-1]["spec_verify_ct"] > 0


def test_plan_accepts_the_published_pair(tmp_path):
    config = json.loads(get_public_path("configs/Qwen3.5-27B.json").read_text())
    config["text_config"]["output_gate_type"] = "swish"
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [
        GALLOP,
        "plan",
        tmp_path,
        "--draft",
        get_public_path("configs/Qwen3.8-27B-DFlash2.json"),
    ]
    command += ["--device=cuda", "--device-memory=80GiB", "--json"]
    stage = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["stages"][0]
    assert stage["weights_bytes"] == pytest.approx(2 * 26.9e9, rel=0.01)
    assert stage["draft_bytes"] > 0
