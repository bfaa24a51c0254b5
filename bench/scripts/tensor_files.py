"""Writes a Qwen3 or its DFlash draft as BF16 safetensors or GGUF, one tensor at a time.

NumPy has no BF16 type, so uint16 arrays hold the bits.
"""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# A file system serialises the writes to one file, so shards are written in parallel.
SHARD_BYTES = 1 << 30
WRITER_THREAD_COUNT = 8


@dataclass(frozen=True)
class LazyTensor:
    name: str
    shape: tuple[int, ...]
    generate_bits: Callable[[], np.ndarray]

    @property
    def byte_count(self) -> int:
        return 2 * math.prod(self.shape)


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Truncates."""
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_float32(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def read_safetensors(directory: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a BF16 model.safetensors, as float32."""
    data = (directory / "model.safetensors").read_bytes()
    data_offset = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:data_offset])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        bits = np.frombuffer(data[data_offset + start : data_offset + end], np.uint16)
        tensors[name] = to_float32(bits).reshape(entry["shape"])
    return tensors


def write_shard(path: Path, tensors: list[LazyTensor]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        offsets = [offset, offset := offset + tensor.byte_count]
        header[tensor.name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(tensor.generate_bits().data)


def write_safetensors(directory: Path, tensors: list[LazyTensor]) -> None:
    shards: list[list[LazyTensor]] = []
    for tensor in tensors:
        if not shards or sum(other.byte_count for other in shards[-1]) >= SHARD_BYTES:
            shards.append([])
        shards[-1].append(tensor)
    count = len(shards)
    files = {f"model-{i:05}-of-{count:05}.safetensors": x for i, x in enumerate(shards, 1)}
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
        list(executor.map(write_shard, [directory / name for name in files], shards))
    index = {
        "metadata": {"total_size": sum(tensor.byte_count for tensor in tensors)},
        "weight_map": {tensor.name: name for name, shard in files.items() for tensor in shard},
    }
    (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def add_gguf_tokenizer(writer: Any, directory: Path, vocab_size: int) -> None:
    from gguf import TokenType

    tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    for text, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id], types[token_id] = text, TokenType.NORMAL
    for token in tokenizer["added_tokens"]:
        tokens[token["id"]] = token["content"]
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    special_tokens = json.loads((directory / "tokenizer_config.json").read_bytes())
    writer.add_eos_token_id(tokens.index(special_tokens["eos_token"]))
    # As in Qwen3's files. Without the key, llama.cpp takes token 11 for BOS.
    writer.add_bos_token_id(tokens.index(special_tokens["pad_token"]))
    writer.add_add_bos_token(False)
    writer.add_chat_template((directory / "chat_template.jinja").read_text("utf-8"))


def write_gguf(
    path: Path, config: dict[str, Any], tensors: list[LazyTensor], tokenizer_directory: Path
) -> None:
    import gguf

    draft = config.get("dflash_config")
    writer = gguf.GGUFWriter(path, "dflash" if draft else "qwen3")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    add_gguf_tokenizer(writer, tokenizer_directory, config["vocab_size"])
    if draft:
        writer.add_mask_token_id(draft["mask_token_id"])
        writer.add_uint32("dflash.block_size", config["block_size"])
        # GGUF names the layer that a hidden state enters, not the layer that it leaves.
        writer.add_array("dflash.target_layers", [i + 1 for i in draft["target_layer_ids"]])

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    draft_names = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    for tensor in tensors:
        source_name = f"model.{tensor.name}" if draft else tensor.name
        name = draft_names.get(tensor.name) or name_map.get_name(source_name, [".weight"])
        if len(tensor.shape) == 1:  # llama.cpp requires norm weights in float32.
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), 2 * tensor.byte_count)
        else:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.uint16), tensor.byte_count, bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        bits = tensor.generate_bits()
        writer.write_tensor_data(to_float32(bits) if bits.ndim == 1 else bits)
    writer.close()
