"""GGUF files, written and decoded by the gguf package."""

import json

import gguf
import numpy as np
import pytest
from checkpoints import get_tool_error, get_tool_output, read_tensor, write_gguf
from harness import DEMO, run_failing_command

# For each type, the byte offsets of the float16 scales in a block.
FLOAT16_OFFSETS = {
    "BF16": [],
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "IQ4_NL": [0],
}
FLOAT16_OFFSETS |= {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_XS": [0],
    "IQ1_M": [54],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "MXFP4": [-1],  # an e8m0 byte, at offset 0
    "NVFP4": [0],
}
FLOAT16_OFFSETS |= dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], [0])
KEYS = {".block_count": 1, ".embedding_length": 128, ".attention.head_count": 2}
UP = "model.layers.0.mlp.up_proj.weight"
ONES = np.ones((4, 32), np.float32)


def make_random_blocks(kind, row_count, column_count):
    """((blocks of random bits, type name), their values)"""
    rng = np.random.default_rng(0)
    ggml_type = gguf.GGMLQuantizationType[kind]
    block_cols, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (row_count * column_count // block_cols, block_bytes), np.uint8)
    for offset in FLOAT16_OFFSETS[kind] or [0]:
        blocks[:, offset + 1] &= 0xBF  # finite
    blocks = blocks.reshape(row_count, -1)
    return (blocks, kind), gguf.dequantize(blocks, ggml_type)


def read_config(path):
    return json.loads(get_tool_output("config", path))


@pytest.mark.parametrize("kind", FLOAT16_OFFSETS)
def test_every_type_decodes_exactly(tmp_path, kind):
    """601 rows draw every entry of the largest codebook."""
    block_cols = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    shape = (601, -(-608 // block_cols) * block_cols)
    tensor, expected = make_random_blocks(kind, *shape)
    path = write_gguf(tmp_path / "m.gguf", "qwen3", KEYS, {"blk.0.ffn_up.weight": tensor})
    for first, n in (0, shape[1]), (256, 256):
        read_kind, values = read_tensor(path, UP, shape, (first, n))
        assert read_kind == kind and np.array_equal(values, expected[:, first : first + n])


def test_nvfp4_matrices_and_experts_have_global_scales(tmp_path):
    (blocks, kind), expected = make_random_blocks("NVFP4", 8, 64)
    scales = np.array([0.3, 7e-5], np.float32)
    tensors = {"blk.0.ffn_up.weight": (blocks, kind), "blk.0.ffn_up.scale": scales[:1]}
    tensors["blk.0.ffn_up_exps.weight"] = blocks.reshape(2, 4, -1), kind
    tensors |= {"blk.0.ffn_up_exps.scale": scales, "blk.0.ffn_up_exps.input_scale": scales}
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", KEYS, tensors)
    experts = [UP.replace("mlp", f"mlp.experts.{i}") for i in range(2)]
    # The reference multiplies in another order, which costs each side one or two roundings.
    np.testing.assert_allclose(read_tensor(path, UP, (8, 64))[1], expected * scales[0], 2**-22)
    for name, values, scale in zip(experts, np.split(expected, 2), scales, strict=True):
        np.testing.assert_allclose(read_tensor(path, name, (4, 64))[1], values * scale, 2**-22)
    get_tool_output(
        "weights", path, f"{UP}:8:64", *(f"{name}:4:64" for name in experts), "check-unused"
    )


def test_a_slice_inside_a_block_is_requantized_to_q8_0(tmp_path):
    tensor, expected = make_random_blocks("Q6_K", 5, 768)
    path = write_gguf(tmp_path / "m.gguf", "dflash", KEYS, {"fc.weight": tensor})
    kind, values = read_tensor(path, "fc.weight", (5, 768), (384, 384))
    groups = expected[:, 384:].reshape(-1, 32)
    half_step = np.abs(groups).max(1, keepdims=True) / 254
    assert (
        kind == "Q8_0"
        and (np.abs(values.reshape(-1, 32) - groups) <= 1.01 * half_step + 1e-5).all()
    )


@pytest.mark.parametrize("kind", ["BF16", "Q4_0"])
def test_only_llama_q_and_k_rows_are_unpermuted(tmp_path, kind):
    (blocks, _), expected = make_random_blocks(kind, 128, 64)
    paired = blocks.reshape(2, 2, 32, -1).swapaxes(1, 2).reshape(blocks.shape)
    for architecture, q_and_k in ("llama", paired), ("qwen2", blocks):
        tensors = {f"blk.0.attn_{x}.weight": (blocks if x == "v" else q_and_k, kind) for x in "qkv"}
        path = write_gguf(tmp_path / "m.gguf", architecture, KEYS, tensors)
        for x in "qkv":
            name = f"model.layers.0.self_attn.{x}_proj.weight"
            assert np.array_equal(read_tensor(path, name, (128, 64), (0, 64, 1))[1], expected[::-1])


def test_stacked_experts_are_split(tmp_path):
    (blocks, kind), expected = make_random_blocks("Q8_0", 12, 64)
    tensors = {"blk.0.ffn_up_exps.weight": (blocks.reshape(3, 4, -1), kind)}
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", KEYS, tensors)
    for i in range(3):
        values = read_tensor(path, f"model.layers.0.mlp.experts.{i}.up_proj.weight", (4, 64))[1]
        assert np.array_equal(values, expected[4 * i : 4 * i + 4])


def test_keys_become_a_transformers_config(tmp_path):
    yarn = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}
    keys = KEYS | yarn | {".rope.scaling.original_context_length": 99, ".rope.freq_base": 5e5}
    tensors = {"token_embd.weight": ONES}
    assert read_config(write_gguf(tmp_path / "no-extension", "qwen2", keys, tensors)) == {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "head_dim": 64,
        "vocab_size": 4,
        "tie_word_embeddings": True,
        "rope_theta": 5e5,
        "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 99},
    }
    keys = KEYS | {".rope.scaling.type": "none", ".rope.dimension_count": 16}
    config = read_config(
        write_gguf(tmp_path / "m.gguf", "llama", keys, tensors | {"output.weight": ONES})
    )
    assert not config["tie_word_embeddings"] and "rope_scaling" not in config
    assert config["partial_rotary_factor"] == 0.25


def test_split_files_are_one_model(tmp_path):
    tensors = {f"blk.{i}.ffn_up.weight": ONES * i for i in range(3)}
    write_gguf(tmp_path / "m.gguf", "qwen3", KEYS, tensors, split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    for part in parts:
        assert np.array_equal(read_tensor(part, UP.replace("0", "2"), (4, 32))[1], ONES * 2)
    parts[1].unlink()
    assert f"{parts[1]}: this part is missing" in get_tool_error("weights", parts[0])
    assert "is one of 3 parts" in get_tool_error(
        "weights", parts[0].rename(tmp_path / "renamed.gguf")
    )


@pytest.mark.parametrize(
    "architecture, keys, tensors, message",
    [
        ("gemma3", {}, {}, "the architecture is gemma3"),
        ("llama", {".expert_count": 8}, {}, "llama.expert_count is 8"),
        ("qwen3", {".pooling_type": 3}, {}, "qwen3.pooling_type is 3"),
        ("qwen35", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version is set"),
        ("qwen35", {".attention.recurrent_layers": [True] * 99}, {}, "block_count entries"),
        ("llama", {}, {"blk.0.attn_sinks.weight": ONES}, "unknown tensor blk.0.attn_sinks.weight"),
        ("llama", {}, {"blk.0.attn_q.weight": ONES}, "not whole heads"),
        ("qwen3", {"general.alignment": 0}, {}, "general.alignment"),
    ],
)
def test_unsupported_files_are_rejected_with_the_cause(
    tmp_path, architecture, keys, tensors, message
):
    path = write_gguf(tmp_path / "m.gguf", architecture, KEYS | keys, tensors)
    line = get_tool_error("weights", path, "check-unused")
    assert message in line and str(path) in line


def test_random_weights_are_rejected_for_gguf(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "qwen3", KEYS, {"blk.0.ffn_up.weight": ONES})
    for args in [path], [DEMO / "target", "--draft", path]:
        line = run_failing_command("serve", *args, "--random-weights", "--port=0")
        assert f"{path}: --random-weights" in line


def test_every_other_type_is_rejected_by_name(tmp_path):
    for kind in gguf.GGMLQuantizationType:
        if kind.name in [*FLOAT16_OFFSETS, "F32", "F16"]:
            continue
        block_cols, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        with pytest.raises(NotImplementedError):  # Every type that it decodes must load.
            gguf.dequantize(np.zeros((2, block_bytes), np.uint8), kind)
        tensors = {"blk.0.ffn_up.weight": (np.zeros((2, block_bytes), np.uint8), kind.name)}
        path = write_gguf(tmp_path / "m.gguf", "qwen3", KEYS, tensors)
        assert f"of type {kind.name}," in get_tool_error("weights", path, f"{UP}:2:{block_cols}")


def test_truncation_at_any_offset_is_reported(tmp_path):
    keys = KEYS | {"tokenizer.ggml.tokens": ["a", "b"]}
    path = write_gguf(tmp_path / "m.gguf", "qwen3", keys, {"blk.0.ffn_up.weight": ONES[:1]})
    data = path.read_bytes()
    for n in [*range(4, len(data), 5), len(data) - 1]:
        path.write_bytes(data[:n])
        assert "is truncated" in get_tool_error("weights", path)
    path.write_bytes(data[:4] + data[4:8][::-1] + data[8:])
    assert "little-endian" in get_tool_error("weights", path)
    path.write_bytes(data[:8] + b"\xff" * 16 + data[24:])
    assert "over 65,536 tensors" in get_tool_error("weights", path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in get_tool_error("weights", path)


@pytest.mark.parametrize("alignment", [32, 256])
def test_only_alignment_padding_may_lie_between_tensors(tmp_path, alignment):
    path, values = tmp_path / "m.gguf", np.arange(9, dtype=np.float32).reshape(1, 9)
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_custom_alignment(alignment)
    writer.add_tensor("blk.0.ffn_gate.weight", -values)
    writer.add_tensor("blk.0.ffn_up.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    data, stride = path.read_bytes(), max(64, alignment)
    for padding_bytes in 0, stride - values.nbytes:
        path.write_bytes(data[: len(data) - padding_bytes])
        assert np.array_equal(read_tensor(path, UP, values.shape)[1], values)

    index = data.index(b"ffn_up.weight") + len(b"ffn_up.weight") + 4 + 2 * 8 + 4
    assert int.from_bytes(data[index : index + 8], "little") == stride
    for offset, extra_bytes, message in [
        (stride, 4096, "has 4096 unused bytes after its last tensor"),
        (stride, 1, "has 1 unused bytes after its last tensor"),
        (32, 0, "blk.0.ffn_up.weight overlaps blk.0.ffn_gate.weight"),
        (stride + alignment, alignment, f"has {alignment} unused bytes before blk.0.ffn_up"),
    ]:
        moved = data[:index] + offset.to_bytes(8, "little") + data[index + 8 :]
        path.write_bytes(moved + bytes(extra_bytes))
        assert f"{path}: {message}" in get_tool_error("weights", path)


def test_mtp_layers_are_skipped(tmp_path):
    keys = KEYS | {".block_count": 2, ".nextn_predict_layers": 1}
    keys |= {".ssm.inner_size": 512, ".ssm.time_step_rank": 4}
    tensors = {
        "blk.0.ssm_dt.bias": ONES,
        "blk.1.nextn.enorm.weight": ONES,
        "blk.1.ffn_up.weight": ONES,
    }
    path = write_gguf(tmp_path / "m.gguf", "qwen35", keys, tensors)
    config = read_config(path)
    assert (config["num_hidden_layers"], config["linear_value_head_dim"]) == (1, 128)
    get_tool_output("weights", path, "model.layers.0.linear_attn.dt_bias:4:32", "check-unused")


@pytest.mark.parametrize("projection", ["q", "k"])
def test_llama_nvfp4_q_and_k_may_have_global_scales(tmp_path, projection):
    (blocks, kind), expected = make_random_blocks("NVFP4", 128, 64)
    interleaved = blocks.reshape(2, 2, 32, -1).swapaxes(1, 2).reshape(blocks.shape)
    module = f"blk.0.attn_{projection}"
    tensors = {f"{module}.weight": (interleaved, kind), f"{module}.scale": np.float32([0.5])}
    path = write_gguf(tmp_path / "m.gguf", "llama", KEYS, tensors)
    values = read_tensor(path, f"model.layers.0.self_attn.{projection}_proj.weight", (128, 64))[1]
    assert np.array_equal(values, 0.5 * expected)


@pytest.mark.parametrize("rope_type", ["linear", "yarn"])
def test_rope_scaling_without_a_factor_is_unscaled(tmp_path, rope_type):
    keys = KEYS | {".rope.scaling.type": rope_type, ".rope.scaling.factor": 0.0}
    config = read_config(write_gguf(tmp_path / "m.gguf", "llama", keys, {}))
    assert config["rope_scaling"] == {"rope_type": rope_type, "factor": 1}
