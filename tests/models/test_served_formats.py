"""Every format, served: the demo pair in each, and the README's pair by name."""

import contextlib
import json
import mmap
import shutil

import gguf
import numpy as np
import pytest
from checkpoints import (
    GGUF_KEYS,
    add_module_prefix,
    encode_bf16,
    make_quantization_config,
    make_vocabulary_keys,
    quantize_fp8,
    quantize_int4,
    read_safetensors,
    write_demo_gguf,
    write_gguf,
    write_model_directory,
)
from harness import DEMO, get_public_path, load_golden_cases, serve
from mock_hub import MockHub

CASES = load_golden_cases()[:8]
CONFIG = json.loads((DEMO / "target" / "config.json").read_text())
TENSORS = read_safetensors(DEMO / "target" / "model.safetensors")


def write_demo_directory(directory, config, tensors):
    shutil.copytree(DEMO / "target", directory)
    return write_model_directory(directory, config, tensors)


def generate(*args, max_new_tokens=32):
    with serve(*args) as server:
        body = {"text": [case["prompt"] for case in CASES], "return_logprob": True}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": max_new_tokens}
        return server.json("/generate", body)


def get_logprobs(replies):
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def assert_close(replies, expected, tolerance):
    """Compares each sequence up to its first differing token; 75% of tokens must be compared."""
    compared_count = 0
    for actual_row, expected_row in zip(get_logprobs(replies), expected, strict=True):
        for (value, token, *_), (expected_value, expected_token, *_) in zip(
            actual_row, expected_row, strict=False
        ):
            assert abs(value - expected_value) < tolerance
            compared_count += 1
            if token != expected_token:
                break
    assert compared_count > 0.75 * sum(map(len, get_logprobs(replies)))


def assert_speculation_is_lossless(replies, *args):
    drafted = generate(*args, "--draft", DEMO / "dflash", "--speculate", "tree")
    assert get_logprobs(drafted) == get_logprobs(replies)
    assert np.mean([reply["meta_info"]["spec_accept_length"] for reply in drafted]) > 3


def test_a_split_gguf_file_matches_the_golden_chats(tmp_path):
    write_demo_gguf(tmp_path / "m.gguf", "qwen3", CONFIG, TENSORS, "BF16", split_max_tensors=20)
    with serve(tmp_path / "m-00001-of-00003.gguf") as server:
        for case in (case for case in CASES if not case["tools"]):
            body = {
                "messages": case["messages"],
                "temperature": 0,
                "max_tokens": case["max_new_tokens"],
            }
            body["chat_template_kwargs"] = {"enable_thinking": case["enable_thinking"]}
            reply = server.json("/v1/chat/completions", body)
            assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"])
            assert reply["usage"]["completion_tokens"] == len(case["output_ids"])
            assert case["text"].endswith(reply["choices"][0]["message"]["content"])


@pytest.mark.parametrize("name", ["dflash", "dflash-sliding"])
def test_a_gguf_draft_needs_the_same_rounds(tmp_path, name):
    config = json.loads((DEMO / name / "config.json").read_text())
    draft = config | config["dflash_config"]
    keys = {
        ".block_size": draft["block_size"],
        "tokenizer.ggml.mask_token_id": draft["mask_token_id"],
    }
    keys[".target_layers"] = [i + 1 for i in draft["target_layer_ids"]]
    if config["use_sliding_window"]:
        keys[".attention.sliding_window"] = config["sliding_window"]
        keys[".attention.sliding_window_pattern"] = ["sliding" in x for x in config["layer_types"]]
    write_demo_gguf(
        tmp_path / "d.gguf",
        "dflash",
        config,
        read_safetensors(DEMO / name / "model.safetensors"),
        "BF16",
        keys,
    )
    rounds = []
    for path in tmp_path / "d.gguf", DEMO / name:
        replies = generate(
            DEMO / "target", "--draft", path, "--speculate", "chain", max_new_tokens=96
        )
        rounds.append([reply["meta_info"]["spec_verify_ct"] for reply in replies])
    assert rounds[0] == rounds[1]


def test_llama_gguf_rope_matches_safetensors(tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    rope = scaling | {"rope_theta": 1e4, "original_max_position_embeddings": 32}
    config = {
        key: CONFIG[key] for key in [*GGUF_KEYS.values(), "vocab_size", "tie_word_embeddings"]
    }
    config |= {"architectures": ["LlamaForCausalLM"], "rope_parameters": rope}
    tensors = {
        name: x for name, x in TENSORS.items() if "q_norm" not in name and "k_norm" not in name
    }
    rotation_counts = 32 * 1e4 ** -(np.arange(32) / 32) / (2 * np.pi)
    smooth_factors = np.clip((rotation_counts - 1) / 3, 0, 1)
    paired = {
        "rope_freqs.weight": (1 / (smooth_factors + (1 - smooth_factors) / 8)).astype(np.float32)
    }
    for name, x in tensors.items():
        is_rotated = "q_proj" in name or "k_proj" in name
        paired[name] = (
            x.reshape(-1, 2, 32, 128).swapaxes(1, 2).reshape(x.shape) if is_rotated else x
        )
    write_demo_gguf(tmp_path / "m.gguf", "llama", config, paired, "F32")
    expected = get_logprobs(generate(write_demo_directory(tmp_path / "original", config, tensors)))
    assert_close(generate(tmp_path / "m.gguf"), expected, 0.02)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1", "Q5_0", "fp8", "awq", "gptq"])
def test_a_quantized_file_matches_its_dequantized_values(tmp_path, kind):
    path = tmp_path / "model"
    if kind.isupper():
        values = write_demo_gguf(path, "qwen3", CONFIG, TENSORS, kind)
    else:
        stored, values = dict(TENSORS), dict(TENSORS)
        for name in (name for name in TENSORS if "_proj" in name):
            weights = stored.pop(name)
            module, values[name] = (
                quantize_fp8(weights) if kind == "fp8" else quantize_int4(weights, kind, 128)
            )
            stored |= add_module_prefix(name.removesuffix(".weight"), module)
        write_demo_directory(
            path, CONFIG | {"quantization_config": make_quantization_config(kind)}, stored
        )
    replies = generate(path)
    # The remaining error is activation rounding; the tolerance is that of the golden tests.
    assert_close(
        replies,
        get_logprobs(generate(write_demo_directory(tmp_path / "floats", CONFIG, values))),
        0.15,
    )
    assert_speculation_is_lossless(replies, path)


def test_a_k_quant_mix_with_iq_tensors_matches_its_dequantized_values(tmp_path):
    """The gguf package cannot encode these types, so their blocks are random."""
    rng = np.random.default_rng(0)
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config |= {"tie_word_embeddings": True, "layer_types": ["full_attention"]}
    shapes = get_layer_shapes(config, "model.layers.0") | {"model.norm": [256]}
    shapes["model.embed_tokens"] = [config["vocab_size"], 256]
    kinds = {"gate_proj": "IQ4_XS", "up_proj": "IQ3_S", "down_proj": "IQ2_XS", "o_proj": "Q8_0"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    stored, values = {}, {}
    for module, shape in shapes.items():
        name, gguf_name = f"{module}.weight", f"{names.get_name(module)}.weight"
        if len(shape) == 1:
            stored[gguf_name] = values[name] = np.ones(shape, np.float32)
            continue
        kind = gguf.GGMLQuantizationType[kinds.get(module.split(".")[-1], "Q4_K")]
        block_cols, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (shape[0], shape[1] // block_cols, block_bytes), np.uint8)
        scales = np.float16([2e-4, 15e-4] if kind.name == "Q4_K" else [2e-4]).view(np.uint8)
        blocks[..., : len(scales)] = scales
        stored[gguf_name] = blocks.reshape(shape[0], -1), kind.name
        values[name] = gguf.dequantize(stored[gguf_name][0], kind)
    keys = {key: config[name] for key, name in GGUF_KEYS.items()} | make_vocabulary_keys(config)
    keys[".rope.freq_base"] = config["rope_parameters"]["rope_theta"]
    path = write_gguf(tmp_path / "m-Q4_K_M.gguf", "qwen3", keys, stored)
    expected = generate(write_demo_directory(tmp_path / "floats", config, values), max_new_tokens=2)
    assert_close(generate(path, max_new_tokens=2), get_logprobs(expected), 0.15)
    with serve(path, "--device=cpu") as server:
        # 65,536 weights of 4.625 bits and their padding, from 2.3125 bits.
        assert "IQ2_XS weights take 0.04 MiB in cpu memory, from 0.02 MiB" in server.read_log()


@pytest.mark.parametrize(
    "option, value, size, max_fraction, tolerance",
    [
        ("--quantize", "q8", "weights_bytes", 0.56, 0.15),
        ("--quantize", "fp8", "weights_bytes", 0.56, 0.3),
        ("--quantize", "q4", "weights_bytes", 0.35, 0.7),
        ("--kv-cache-dtype", "int8", "kv_bytes", 0.56, 0.15),
    ],
)
def test_load_time_quantization_saves_memory_and_preserves_the_output(
    option, value, size, max_fraction, tolerance
):
    sizes = []
    for options in [], [option, value]:
        with serve(DEMO / "target", "--max-total-tokens", 1024, *options) as server:
            sizes.append(server.json("/server_info")["stages"][0][size])
    assert sizes[1] < max_fraction * sizes[0]
    replies = generate(DEMO / "target", option, value)
    assert_close(replies, [[top[0][::-1] for top in case["top5"]] for case in CASES], tolerance)
    assert_speculation_is_lossless(replies, DEMO / "target", option, value)


def get_layer_shapes(config, prefix):
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes |= add_module_prefix(
        "self_attn", {"q_proj": [q, hidden], "o_proj": [hidden, q], "q_norm": [head]}
    )
    shapes |= add_module_prefix(
        "self_attn", {"k_proj": [kv, hidden], "v_proj": [kv, hidden], "k_norm": [head]}
    )
    shapes |= add_module_prefix(
        "mlp", {"gate_proj": [mlp, hidden], "up_proj": [mlp, hidden], "down_proj": [hidden, mlp]}
    )
    return add_module_prefix(prefix, shapes)


def publish_random(hub, model, directory, config, *shards):
    rng = np.random.default_rng(0)

    def make_tensor(shape):
        if len(shape) == 1:
            return encode_bf16(np.ones(shape))
        noise = encode_bf16(rng.standard_normal(sum(shape)) / np.sqrt(shape[1]))
        return np.lib.stride_tricks.sliding_window_view(noise, shape[1])[: shape[0]]

    write_model_directory(
        directory, config, *({f"{k}.weight": make_tensor(v) for k, v in x.items()} for x in shards)
    )
    files = {}
    for path in directory.iterdir():
        with path.open("rb") as file:
            files[path.name] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    hub.publish(model, files)


def test_the_published_pairs_layout_generates_with_the_draft_on(tmp_path, request):
    """Qwen3-8B and its draft, with random weights and fewer layers: 3.8 GB."""
    target = json.loads(get_public_path("configs/Qwen3-8B.json").read_text()) | {
        "num_hidden_layers": 2
    }
    draft = json.loads(get_public_path("configs/specforge-qwen3-8b-dflash.json").read_text())
    draft |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_target_layers": 2}
    draft["dflash_config"]["target_layer_ids"] = [0] * 5
    hidden, table = target["hidden_size"], [target["vocab_size"], target["hidden_size"]]
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    (tmp_path / "target").mkdir()
    for path in get_public_path("qwen3-tokenizer").iterdir():
        shutil.copyfile(path, tmp_path / "target" / path.name)

    with contextlib.closing(MockHub(tmp_path / "home")) as hub:
        names = "Qwen/Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16"
        first = {"model.embed_tokens": table} | get_layer_shapes(target, "model.layers.0")
        second = get_layer_shapes(target, "model.layers.1") | {"model.norm": [hidden]}
        publish_random(
            hub, names[0], tmp_path / "target", target, first, second, {"lm_head": table}
        )
        inputs = {"fc": [hidden, 5 * hidden], "hidden_norm": [hidden], "norm": [hidden]}
        publish_random(
            hub, names[1], tmp_path / "draft", draft, inputs | get_layer_shapes(draft, "layers.0")
        )

        replies = []
        for mode, offline in ("chain", ""), ("off", "1"):
            env = hub.get_client_variables() | {"HF_HUB_OFFLINE": offline}
            with serve(names[0], "--draft", names[1], "--speculate", mode, env=env) as server:
                body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
                body |= {"seed": 1, "logprobs": True, "return_meta_info": True}
                replies.append(server.json("/v1/chat/completions", body))
    assert replies[0]["meta_info"]["spec_verify_ct"] >= 1
    assert replies[0]["usage"]["completion_tokens"] == 6
    assert (
        replies[0]["choices"][0]["logprobs"]["content"]
        == replies[1]["choices"][0]["logprobs"]["content"]
    )
