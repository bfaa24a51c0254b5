"""Writes checkpoint files, and reads them back through gallop."""

import json
import subprocess

import gguf
import numpy as np
from harness import DEMO, GALLOP, get_tool_path

DEMO_CONFIG = json.loads((DEMO / "target" / "config.json").read_text())


def run_tool(*args, **options):
    command = [get_tool_path("checkpoint_tool"), *map(str, args)]
    return subprocess.run(command, capture_output=True, timeout=60, **options)


def get_tool_output(*args, **options):
    result = run_tool(*args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_tool_error(*args, **options):
    """Asserts that checkpoint_tool fails with one error line, and returns that line."""
    result = run_tool(*args, **options)
    lines = result.stderr.decode(errors="replace").splitlines()
    assert result.returncode == 1 and [lines[-1]] == [x for x in lines if "error: " in x], lines
    return lines[-1]


def read_tensor(path, name, shape, columns=None, as_type=None, mode="weights"):
    """(type, float32 values). `columns` is (first, count), or (first, count, k) for rows [::-k]."""
    step = ":".join(map(str, [name, *shape, *(columns or ())]))
    output = get_tool_output(mode, path, step, *([f"as={as_type}"] if as_type else []))
    type_name, values = output.split(b"\n", 1)
    return type_name.decode(), np.frombuffer(values, np.float32).reshape(
        -1, columns[1] if columns else shape[1]
    )


def plan_weights_bytes(path, *flags):
    command = [GALLOP, "plan", path, *(flags or ["--device-memory=200GiB"]), "--json"]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return json.loads(output)["stages"][0]["weights_bytes"]


def encode_bf16(values):
    """Returns the BF16 bits of `values`, rounded toward zero."""
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def decode_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


# numpy has neither BF16 nor FP8, so unsigned arrays hold their bits.
DTYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "uint8": "F8_E4M3"}
DTYPES |= {"int32": "I32", "int64": "I64", "float64": "F64"}


def write_safetensors(path, tensors):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in tensors.items():
        offsets = [offset, offset := offset + array.nbytes]
        header[name] = {
            "dtype": DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in tensors.values():
            for first in range(0, len(array), 256):
                file.write(array[first : first + 256].tobytes())


def read_safetensors(path):
    """A BF16 file's tensors, as float32."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        assert entry["dtype"] == "BF16"
        first, end = entry["data_offsets"]
        bits = np.frombuffer(data[start + first : start + end], np.uint16)
        tensors[name] = decode_bf16(bits).reshape(entry["shape"])
    return tensors


def write_model_directory(directory, config, *shards):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        write_safetensors(directory / "model.safetensors", shards[0])
        return directory
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(directory / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


GGUF_KEYS = {
    ".block_count": "num_hidden_layers",
    ".context_length": "max_position_embeddings",
    ".embedding_length": "hidden_size",
    ".feed_forward_length": "intermediate_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def make_vocabulary_keys(config):
    """The demo tokenizer, as GGUF keys."""
    source = json.loads((DEMO / "target" / "tokenizer.json").read_text())
    tokens = [f"[PAD{i}]" for i in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, i in source["model"]["vocab"].items():
        tokens[i], types[i] = text, gguf.TokenType.NORMAL
    for added in source["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in source["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": (DEMO / "target" / "chat_template.jinja").read_text(),
    }


def write_gguf(path, architecture, keys, tensors, **options):
    """A tensor is an array, or (blocks, type name). A key's leading dot is the architecture."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        name = architecture + key if key[0] == "." else key
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_demo_gguf(path, architecture, config, tensors, kind, extra_keys=None, **options):
    """Writes the demo target or draft. Returns the dequantized tensors by transformers name."""
    keys = {key: config[name] for key, name in GGUF_KEYS.items()} | make_vocabulary_keys(
        DEMO_CONFIG
    )
    keys[".rope.freq_base"] = config["rope_parameters"]["rope_theta"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    draft_names = {"hidden_norm.weight": "enc.output_norm.weight"}
    stored, values, ggml_type = {}, {}, gguf.GGMLQuantizationType[kind]
    for name, array in tensors.items():
        new_name = names.get_name("model." + name.removeprefix("model."), [".weight"])
        blocks = gguf.quantize(array, ggml_type) if array.ndim == 2 else None
        stored[new_name or draft_names.get(name, name)] = (
            array if blocks is None else (blocks, kind)
        )
        values[name] = array if blocks is None else gguf.dequantize(blocks, ggml_type)
    write_gguf(path, architecture, keys | (extra_keys or {}), stored, **options)
    return values


def decode_fp8(codes):
    """Decodes e4m3 from its definition."""
    exponent, fraction = (codes >> 3 & 15).astype(np.int32), (codes & 7) / 8
    size = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    return np.where(codes & 128, -size, size).astype(np.float32)


def encode_fp8(values):
    magnitudes = decode_fp8(np.arange(127, dtype=np.uint8))
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, np.abs(values))
    return (codes + 128 * (values < 0)).astype(np.uint8)


def broadcast_scales(scales, group_shape, shape):
    """Expands group scales to one scale per weight."""
    full = np.repeat(np.repeat(scales, group_shape[0], 0), group_shape[1], 1)
    return full[: shape[0], : shape[1]].astype(np.float32)


def quantize_fp8(weights):
    """Returns a module's tensors in Qwen's block FP8 format, and their dequantized values."""
    magnitudes = np.abs(weights)
    for axis, n in enumerate(weights.shape):
        magnitudes = np.maximum.reduceat(magnitudes, np.arange(0, n, 128), axis)
    scales = encode_bf16(magnitudes / 448)
    weight_scales = broadcast_scales(decode_bf16(scales), (128, 128), weights.shape)
    codes = encode_fp8(weights / weight_scales)
    return {"weight": codes, "weight_scale_inv": scales}, decode_fp8(codes) * weight_scales


def pack_words(nibbles, order=range(8)):
    """Packs groups of 8 along the last axis into int32; element order[0] is the low nibble."""
    groups = nibbles.reshape(len(nibbles), -1, 8).astype(np.uint32)
    return sum(groups[..., source] << 4 * index for index, source in enumerate(order)).view(
        np.int32
    )


def quantize_int4(weights, packing, group_size):
    """Returns a module's tensors in AutoAWQ's or GPTQModel's format, and their values."""
    row_count, column_count = weights.shape
    size = column_count if group_size < 0 else group_size
    groups = weights.reshape(row_count, -1, size)
    scales = (np.ptp(groups, axis=2) / 15).astype(np.float16)
    zeros = np.clip(np.rint(-groups.min(2) / scales), 0, 15)
    scale, zero = (broadcast_scales(x, (1, size), weights.shape) for x in (scales, zeros))
    codes = np.clip(np.rint(weights / scale) + zero, 0, 15)
    if packing == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": pack_words(codes.T, order), "qzeros": pack_words(zeros.T, order)}
    else:
        tensors = {
            "qweight": pack_words(codes).T,
            "qzeros": pack_words(zeros.T) - np.int32(0x11111111 if packing == "gptq" else 0),
            "g_idx": np.arange(column_count, dtype=np.int32) // size,
            "bias": np.zeros(row_count, np.float16),
        }
    return tensors | {"scales": scales.T}, (codes - zero) * scale


def make_quantization_config(packing, group_size=128):
    if packing == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    shared = {"bits": 4, "group_size": group_size}
    if packing == "awq":
        return shared | {"quant_method": "awq", "version": "GEMM", "zero_point": True}
    return shared | {"quant_method": "gptq", "checkpoint_format": packing, "desc_act": False}


def add_module_prefix(module, tensors):
    return {f"{module}.{name}": array for name, array in tensors.items()}
