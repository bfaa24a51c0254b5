"""Safetensors checkpoints: plain, sharded, quantized, synthetic and corrupt."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    add_module_prefix,
    decode_bf16,
    decode_fp8,
    encode_bf16,
    get_tool_error,
    get_tool_output,
    make_quantization_config,
    quantize_fp8,
    quantize_int4,
    read_tensor,
    write_model_directory,
)

WEIGHTS = np.random.default_rng(0).standard_normal((136, 384), np.float32)
STEP = "m.weight:136:384"


@pytest.mark.parametrize("dtype, name", [(np.float32, "F32"), (np.float16, "F16")])
def test_reads_what_the_safetensors_library_writes(tmp_path, dtype, name):
    (tmp_path / "config.json").write_text("\ufeff{}\r\n")
    stored = WEIGHTS.astype(dtype)
    safetensors.numpy.save_file({"m": stored.reshape(2, 68, 384)}, tmp_path / "model.safetensors")
    for path in tmp_path, tmp_path / "config.json", tmp_path / "model.safetensors":
        kind, values = read_tensor(path, "m", WEIGHTS.shape)
        assert kind == name and np.array_equal(values, stored)
    assert np.array_equal(read_tensor(tmp_path, "m", WEIGHTS.shape, (7, 40))[1], stored[:, 7:47])


def test_shards_are_one_checkpoint(tmp_path):
    bits = encode_bf16(WEIGHTS)
    write_model_directory(tmp_path, {}, {"a": WEIGHTS[:1]}, {"b": bits})
    assert np.array_equal(read_tensor(tmp_path, "b", bits.shape)[1], decode_bf16(bits))
    get_tool_output("weights", tmp_path, "a:1:384", "b:136:384", "check-unused")
    assert "00002.safetensors: unknown tensor b" in get_tool_error(
        "weights", tmp_path, "a:1:384", "check-unused"
    )
    assert "no tensor c" in get_tool_error("weights", tmp_path, "c:1:384")
    assert "b is [136, 384], but the config requires [384, 136]" in get_tool_error(
        "weights", tmp_path, "b:384:136"
    )


def replace_header(header, body_bytes=16):
    text = header if isinstance(header, bytes) else json.dumps({"b": header}).encode()
    return lambda _: len(text).to_bytes(8, "little") + text + bytes(body_bytes)


ENTRY = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated, inside its header"),
        (lambda data: data[:8], "not a safetensors file"),
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda _: b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors file"),
        (replace_header(b'{"b": '), "header is damaged"),
        (replace_header(3), "entry for b is damaged"),
        (replace_header(ENTRY | {"data_offsets": [16, 0]}), "entry for b is damaged"),
        (replace_header(ENTRY | {"shape": [-4]}), "entry for b is damaged"),
        (replace_header(ENTRY | {"shape": [2**62, 4], "data_offsets": [0, 0]}), "is damaged"),
        (replace_header(ENTRY | {"shape": [1] * 9}), "entry for b is damaged"),
        (replace_header(ENTRY | {"shape": [5]}), "16 bytes but its shape requires 20"),
        (replace_header(ENTRY | {"dtype": "F4"}), "b is of type F4"),
        (replace_header(json.dumps({"a": ENTRY}).encode()), "tensor a is also in"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    write_model_directory(tmp_path, {}, {"a": WEIGHTS[0]}, {"b": WEIGHTS[0, :4]})
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    line = get_tool_error("weights", tmp_path, "b:1:4")
    assert message in line and shard.name in line


@pytest.mark.parametrize(
    "ranges, body_bytes, message",
    [
        ([[0, 16], [0, 16]], 16, "overlaps"),
        ([[8, 24], [0, 16]], 24, "a overlaps b"),
        ([[4, 20], [20, 36]], 36, "has 4 unused bytes before a"),
        ([[0, 16], [20, 36]], 36, "has 4 unused bytes before b"),
        ([[0, 16], [16, 32]], 32 + 4096, "has 4096 unused bytes after its last tensor"),
    ],
)
def test_tensors_must_cover_the_file_exactly(tmp_path, ranges, body_bytes, message):
    header = {name: ENTRY | {"data_offsets": x} for name, x in zip("ab", ranges, strict=True)}
    path = write_model_directory(tmp_path, {}, {"a": WEIGHTS[0]}) / "model.safetensors"
    path.write_bytes(replace_header(json.dumps(header).encode(), body_bytes)(b""))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(path)
    line = get_tool_error("weights", tmp_path)
    assert message in line and str(path) in line


def test_empty_tensors_and_any_order_are_accepted(tmp_path):
    tensors = {"z": WEIGHTS[0], "empty": WEIGHTS[:0], "a": WEIGHTS[1].astype(np.float16)}
    (tmp_path / "config.json").write_text("{}")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert np.array_equal(read_tensor(tmp_path, "a", (1, 384))[1][0], tensors["a"])


def test_a_missing_or_non_regular_shard_is_named(tmp_path):
    write_model_directory(tmp_path, {}, {"a": WEIGHTS}, {"b": WEIGHTS})
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.unlink()
    assert f"{shard}: this shard is missing" in get_tool_error("weights", tmp_path)
    os.mkfifo(shard)
    assert f"{shard}: not a regular file" in get_tool_error("weights", tmp_path)


@pytest.mark.parametrize("name", ["../other/{}", "x/../../other/{}", "OTHER/{}"])
def test_a_shard_outside_the_directory_is_rejected(tmp_path, name):
    other = write_model_directory(tmp_path / "other", {}, {"a": WEIGHTS})
    directory = write_model_directory(tmp_path / "model", {})
    (directory / "x").mkdir()
    shard = name.replace("OTHER", str(other)).format("model.safetensors")
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": shard}})
    )
    assert "outside the model directory" in get_tool_error("weights", directory)


def test_block_fp8_decodes_exactly(tmp_path):
    tensors, expected = quantize_fp8(WEIGHTS * np.linspace(1, 9, 384, dtype=np.float32))
    finite = np.array([code for code in range(256) if code & 127 != 127], np.uint8)
    tensors["weight"][0, :128], tensors["weight"][1, :126] = finite[:128], finite[128:]
    expected[:2, :128] = (
        decode_fp8(tensors["weight"][:2, :128]) * decode_bf16(tensors["weight_scale_inv"])[0, 0]
    )
    write_model_directory(
        tmp_path,
        {"quantization_config": make_quantization_config("fp8")},
        add_module_prefix("m", tensors),
    )
    kind, values = read_tensor(tmp_path, "m.weight", WEIGHTS.shape)
    assert kind == "FP8" and np.array_equal(values, expected)
    kind, values = read_tensor(tmp_path, "m.weight", WEIGHTS.shape, (128, 160))
    assert kind == "FP8" and np.array_equal(values, expected[:, 128:288])
    assert np.array_equal(
        read_tensor(tmp_path, "m.weight", WEIGHTS.shape, (0, 384, 3))[1], expected[::-3]
    )
    get_tool_output("weights", tmp_path, STEP, "check-unused")


@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("packing", ["awq", "gptq", "gptq_v2"])
def test_four_bit_weights_decode_exactly(tmp_path, packing, group_size):
    weights = WEIGHTS.copy()
    weights[3] = np.abs(weights[3])  # A zero point of 0, which GPTQ's first format stores as -1.
    tensors, expected = quantize_int4(weights, packing, group_size)
    config = {"quantization_config": make_quantization_config(packing, group_size)}
    write_model_directory(tmp_path, config, add_module_prefix("m", tensors))
    kind, values = read_tensor(tmp_path, "m.weight", WEIGHTS.shape)
    assert kind == packing[:4].upper() and np.array_equal(values, expected)
    assert np.array_equal(
        read_tensor(tmp_path, "m.weight", WEIGHTS.shape, (96, 288, 3))[1], expected[::-3, 96:]
    )
    get_tool_output("weights", tmp_path, STEP, "check-unused")


@pytest.mark.parametrize(
    "settings, tensors, message",
    [
        ({"quant_method": "bitsandbytes"}, {}, "quant_method is bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [128, 64]}, {}, "weight_block_size"),
        ({"bits": 8}, {}, "bits is 8"),
        ({"group_size": 16}, {}, "group_size is 16"),
        ({"group_size": 64}, {}, "m.qzeros is [3, 17]"),
        ({"checkpoint_format": "marlin"}, {}, "packing is marlin"),
        ({}, {"g_idx": np.arange(384, dtype=np.int32) % 3}, "desc_act"),
        ({}, {"scales": None}, "m.qweight has no scales"),
        ({}, {"qweight": np.zeros((48, 136), np.float16)}, "m.qweight is of type F16"),
        ({}, {"bias": np.ones(136, np.float16)}, "unknown tensor m.bias"),
    ],
)
def test_unsupported_quantizations_are_rejected_by_name(tmp_path, settings, tensors, message):
    stored = {
        k: v for k, v in (quantize_int4(WEIGHTS, "gptq", 128)[0] | tensors).items() if v is not None
    }
    config = {"quantization_config": make_quantization_config("gptq") | settings}
    write_model_directory(tmp_path, config, add_module_prefix("m", stored))
    assert message in get_tool_error("weights", tmp_path, STEP, "check-unused")


def test_random_weights_keep_activations_in_range(tmp_path):
    path = tmp_path / "some.json"
    path.write_text('{"torch_dtype": "float16"}')
    kind, up = read_tensor(path, "up_proj.weight", (256, 1024), mode="random")
    products = up @ up.T
    assert kind == "F16" and np.abs(products - np.eye(256)).max() < 0.2
    assert np.array_equal(up, read_tensor(path, "up_proj.weight", (256, 1024), mode="random")[1])
    assert (
        np.abs(up @ read_tensor(path, "gate_proj.weight", (256, 1024), mode="random")[1].T).max()
        < 0.2
    )
    assert (
        np.abs(read_tensor(path, "model.norm.weight", (1, 64), mode="random")[1] - 1).max() < 0.11
    )


@pytest.mark.parametrize("packing", ["fp8", "awq"])
def test_shapes_follow_the_quantization_config(tmp_path, packing):
    write_model_directory(tmp_path, {"quantization_config": make_quantization_config(packing)})
    types = get_tool_output(
        "shapes", tmp_path, "mlp.up_proj.weight:256:256", "lm_head.weight:256:256"
    )
    assert types.decode().split() == [packing.upper(), "BF16"]
