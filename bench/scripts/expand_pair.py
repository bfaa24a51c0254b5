"""Embeds the demo pair in the shape of a larger Qwen3, to time speculation with no download.

The result costs what that model and its DFlash draft cost to run, and generates and accepts what
the demo pair does. It is written to OUTPUT_DIRECTORY/target and OUTPUT_DIRECTORY/dflash.
"""

# The residual stream holds hidden_size / 128 copies of the demo model's, and each RMSNorm weight is
# scaled so that the next matrix averages them. The last channel instead holds a constant, which is
# a bias in the LM head that gives the added tokens no probability. All other weights are random
# filler. An added MLP unit or value dimension has no effect because its whole input row is
# negligible. No matrix has zeros, and each row has the dynamic range of trained weights, so a
# lossless packing with one exponent base per row compresses them as it does a real checkpoint.

import argparse
import functools
import json
import shutil
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tensor_files import (
    LazyTensor,
    read_safetensors,
    to_bf16,
    to_float32,
    write_gguf,
    write_safetensors,
)

Config = dict[str, Any]
Weights = dict[str, np.ndarray]

DEMO_HIDDEN_SIZE, DEMO_INTERMEDIATE_SIZE, DEMO_HEAD_DIM = 128, 256, 64
DEMO_KV_HEAD_COUNT, DEMO_GROUP_SIZE, DEMO_VOCAB_SIZE = 2, 2, 768
# An added token's logit is the product of these, divided by the final residual's RMS (up to 55).
BIAS_CHANNEL_VALUE, BIAS_NORM_WEIGHT, BIAS_HEAD_WEIGHT = 2.0**-4, 8, -4096
NEGLIGIBLE_SCALE = 2.0**-20
FILLER_STD = 0.02
NEGLIGIBLE_STD = FILLER_STD * NEGLIGIBLE_SCALE
FILLER_POOL_SIZE = 1 << 21
DEFAULT_DRAFT_LAYER_COUNT = 5
# The minimum of each config key that gives the shape, and the number it must be a multiple of.
SHAPE_LIMITS = {
    "hidden_size": (4 * DEMO_HIDDEN_SIZE, DEMO_HIDDEN_SIZE),
    "intermediate_size": (DEMO_INTERMEDIATE_SIZE, 1),
    "head_dim": (DEMO_HEAD_DIM, DEMO_HEAD_DIM),
    "num_attention_heads": (DEMO_KV_HEAD_COUNT * DEMO_GROUP_SIZE, 1),
    "num_key_value_heads": (DEMO_KV_HEAD_COUNT, 1),
    "num_hidden_layers": (2, 1),
    "vocab_size": (DEMO_VOCAB_SIZE, 1),
    "max_position_embeddings": (1, 1),
}


def get_copy_weights(copy_count: int) -> np.ndarray:
    """Returns copy_count powers of two that sum to 1, so that scaling is exact in BF16."""
    power = 1 << (copy_count - 1).bit_length()
    return np.where(np.arange(copy_count) < power - copy_count, 2, 1).astype(np.float32) / power


def get_channel_weights(config: Config) -> np.ndarray:
    """Returns [copy_count, 128] weights that average the copies and omit the bias channel."""
    copy_count = config["hidden_size"] // DEMO_HIDDEN_SIZE
    weights = np.tile(get_copy_weights(copy_count)[:, None], (1, DEMO_HIDDEN_SIZE))
    weights[:, -1] = [*get_copy_weights(copy_count - 1), 0]
    return weights


@functools.cache
def get_filler_pool(std: float) -> np.ndarray:
    return to_bf16(np.random.default_rng(0).standard_normal(FILLER_POOL_SIZE, np.float32) * std)


def fill_from_pool(matrix: np.ndarray, pool: np.ndarray, name: str) -> None:
    """Copies random slices of pool, which is much faster than drawing every value."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    column_count = matrix.shape[1]
    rows_per_slice = len(pool) // 2 // column_count
    for first_row in range(0, len(matrix), rows_per_slice):
        rows = matrix[first_row : first_row + rows_per_slice].reshape(-1)
        offset = generator.integers(len(pool) // 2 // column_count) * column_count
        rows[:] = pool[offset : offset + len(rows)]


def make_matrix(
    name: str, shape: tuple[int, int], std: float, index: Any = None, values: Any = None
) -> LazyTensor:
    """Returns filler with the given std, in which matrix[index] is set to values, if given."""

    def generate_matrix() -> np.ndarray:
        matrix: np.ndarray = np.empty(shape, np.uint16)
        fill_from_pool(matrix, get_filler_pool(std), name)
        if values is not None:
            matrix[index] = to_bf16(values)
        return matrix

    return LazyTensor(name, shape, generate_matrix)


def make_vector(name: str, values: np.ndarray) -> LazyTensor:
    return LazyTensor(name, values.shape, lambda: to_bf16(values))


def expand_norm(
    name: str, weight: np.ndarray, config: Config, bias_weight: float = 0
) -> LazyTensor:
    values = (get_channel_weights(config) * weight).ravel()
    values[-1] = bias_weight
    return make_vector(name, values)


def preserve_bias_channel(tensor: LazyTensor) -> LazyTensor:
    """Makes the last row of a matrix that writes to the residual stream negligible."""

    def generate_matrix() -> np.ndarray:
        matrix = tensor.generate_bits()
        matrix[-1] = to_bf16(to_float32(matrix[-1]) * NEGLIGIBLE_SCALE)
        return matrix

    return LazyTensor(tensor.name, tensor.shape, generate_matrix)


def get_head_indices(heads: np.ndarray, dimensions: np.ndarray, head_dim: int) -> np.ndarray:
    return (heads[:, None] * head_dim + dimensions).ravel()


def expand_layer(prefix: str, demo: Weights, config: Config) -> Iterator[LazyTensor]:
    """demo holds one demo layer by module name. If it is empty, the layer is the identity."""
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    query_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    intermediate_size = config["intermediate_size"]
    copy_count, stride = hidden_size // DEMO_HIDDEN_SIZE, head_dim // DEMO_HEAD_DIM

    def expand_input(
        module: str, size: int, std: float, rows: np.ndarray, demo_rows: np.ndarray
    ) -> LazyTensor:
        values = np.tile(demo[module][demo_rows], (1, copy_count)) if demo else None
        return make_matrix(f"{prefix}.{module}.weight", (size, hidden_size), std, rows, values)

    def expand_output(
        module: str, size: int, columns: np.ndarray, demo_columns: np.ndarray, scale: Any = 1
    ) -> LazyTensor:
        values = np.tile(demo[module][:, demo_columns] * scale, (copy_count, 1)) if demo else None
        name = f"{prefix}.{module}.weight"
        matrix = make_matrix(name, (hidden_size, size), FILLER_STD, np.s_[:, columns], values)
        return preserve_bias_channel(matrix)

    for module in "input_layernorm", "post_attention_layernorm":
        weight = demo.get(module, np.ones(DEMO_HIDDEN_SIZE))
        yield expand_norm(f"{prefix}.{module}.weight", weight, config)
    for module in "self_attn.q_norm", "self_attn.k_norm":
        weight = demo.get(module, np.ones(DEMO_HEAD_DIM))
        yield make_vector(f"{prefix}.{module}.weight", weight.repeat(stride))

    # Every query head that reads a demo KV head repeats a demo query head; o_proj averages them.
    group_size = query_size // kv_size
    heads, dimensions = np.arange(DEMO_KV_HEAD_COUNT * group_size), np.arange(DEMO_HEAD_DIM)
    demo_heads = heads // group_size * DEMO_GROUP_SIZE + heads % group_size % DEMO_GROUP_SIZE
    head_weights: np.ndarray = np.empty(len(heads), np.float32)
    for demo_head, count in enumerate(np.bincount(demo_heads)):
        head_weights[demo_heads == demo_head] = get_copy_weights(int(count))
    demo_queries = get_head_indices(demo_heads, dimensions, DEMO_HEAD_DIM)
    demo_keys = np.arange(DEMO_KV_HEAD_COUNT * DEMO_HEAD_DIM)

    # RoPE frequency i of a demo head is frequency i * stride here. The dimensions in between repeat
    # the key, which keeps its RMS, and are negligible in the query. q_norm therefore scales the
    # query by sqrt(stride), which cancels the smaller 1 / sqrt(head_dim).
    rows = get_head_indices(heads, dimensions * stride, head_dim)
    yield expand_input("self_attn.q_proj", query_size, NEGLIGIBLE_STD, rows, demo_queries)
    rows = np.arange(DEMO_KV_HEAD_COUNT * head_dim)
    yield expand_input("self_attn.k_proj", kv_size, FILLER_STD, rows, demo_keys.repeat(stride))
    rows = get_head_indices(np.arange(DEMO_KV_HEAD_COUNT), dimensions, head_dim)
    yield expand_input("self_attn.v_proj", kv_size, NEGLIGIBLE_STD, rows, demo_keys)
    columns = get_head_indices(heads, dimensions, head_dim)
    scale = head_weights.repeat(DEMO_HEAD_DIM)
    yield expand_output("self_attn.o_proj", query_size, columns, demo_queries, scale)

    units = np.arange(DEMO_INTERMEDIATE_SIZE)
    yield expand_input("mlp.gate_proj", intermediate_size, FILLER_STD, units, units)
    yield expand_input("mlp.up_proj", intermediate_size, NEGLIGIBLE_STD, units, units)
    yield expand_output("mlp.down_proj", intermediate_size, units, units)


def expand_layers(
    prefix: str, demo: Weights, config: Config, layer_indices: list[int]
) -> Iterator[LazyTensor]:
    """Puts demo layer i at layer_indices[i]."""
    for index in range(config["num_hidden_layers"]):
        layer = {}
        if index in layer_indices:
            demo_prefix = f"{prefix}.{layer_indices.index(index)}."
            layer = {
                name.removeprefix(demo_prefix).removesuffix(".weight"): weight
                for name, weight in demo.items()
                if name.startswith(demo_prefix)
            }
        yield from expand_layer(f"{prefix}.{index}", layer, config)


def expand_embedding(name: str, table: np.ndarray, config: Config) -> LazyTensor:
    shape = config["vocab_size"], config["hidden_size"]
    copy_count = shape[1] // DEMO_HIDDEN_SIZE

    def generate_embedding() -> np.ndarray:
        # An added row's magnitudes are within 2^15 of BIAS_HEAD_WEIGHT, its largest.
        noise = to_float32(get_filler_pool(FILLER_STD))
        matrix: np.ndarray = np.empty(shape, np.uint16)
        fill_from_pool(
            matrix, to_bf16(noise + np.copysign(BIAS_HEAD_WEIGHT * 2.0**-15, noise)), name
        )
        matrix[: len(table)] = to_bf16(np.tile(table, (1, copy_count)))
        matrix[: len(table), -1] = to_bf16(np.array([BIAS_CHANNEL_VALUE]))
        matrix[len(table) :, -1] = to_bf16(np.array([BIAS_HEAD_WEIGHT]))
        return matrix

    return LazyTensor(name, shape, generate_embedding)


def expand_target(demo: Weights, config: Config, aux_layers: list[int]) -> Iterator[LazyTensor]:
    table = demo["model.embed_tokens.weight"]
    yield expand_embedding("model.embed_tokens.weight", table, config)
    if not config["tie_word_embeddings"]:
        yield expand_embedding("lm_head.weight", table, config)
    yield expand_norm("model.norm.weight", demo["model.norm.weight"], config, BIAS_NORM_WEIGHT)
    # The demo draft reads the outputs of demo layers 0 and 2. The first of aux_layers holds the
    # former, and all the others hold the latter.
    layer_indices = [0, aux_layers[0] + 1, aux_layers[1], aux_layers[-1] + 1]
    yield from expand_layers("model.layers", demo, config, layer_indices)


def expand_draft(demo: Weights, config: Config) -> Iterator[LazyTensor]:
    copy_count = config["hidden_size"] // DEMO_HIDDEN_SIZE
    first, second = np.hsplit(demo["fc.weight"], 2)
    aux_weights = get_copy_weights(len(config["dflash_config"]["target_layer_ids"]) - 1)
    channel_weights = get_channel_weights(config)
    channel_weights[-1, -1] = channel_weights[-1, 0] / 16  # Avoids a column of zeros.
    blocks = [first, *(second * weight for weight in aux_weights)]
    rows = to_bf16(np.hstack([np.tile(x, copy_count) * channel_weights.ravel() for x in blocks]))
    shape = config["hidden_size"], rows.shape[1]
    yield LazyTensor("fc.weight", shape, lambda: np.tile(rows, (copy_count, 1)))
    yield expand_norm("hidden_norm.weight", demo["hidden_norm.weight"], config)
    yield expand_norm("norm.weight", demo["norm.weight"], config, BIAS_NORM_WEIGHT)
    yield from expand_layers("layers", demo, config, [0, config["num_hidden_layers"] - 1])


def read_config(path: Path) -> Config:
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or config.get("model_type") != "qwen3":
        raise ValueError(f'{path}: model_type must be "qwen3", as the demo pair is a dense Qwen3')
    return config


def apply_shape(demo_config: Config, shape: Config, role: str) -> Config:
    for key, (minimum, multiple) in SHAPE_LIMITS.items():
        value = shape.get(key)
        if not isinstance(value, int) or value < minimum or value % multiple:
            expected = f"at least {minimum}" + (f" and a multiple of {multiple}" * (multiple > 1))
            raise ValueError(f"the {role}'s {key} is {value}, expected an integer of {expected}")
    group_size, remainder = divmod(shape["num_attention_heads"], shape["num_key_value_heads"])
    if group_size < DEMO_GROUP_SIZE or remainder:
        raise ValueError(
            f"the {role}'s num_attention_heads must be a multiple of num_key_value_heads, "
            f"and at least {DEMO_GROUP_SIZE} times as large"
        )
    config = demo_config | {key: shape[key] for key in SHAPE_LIMITS}
    config["layer_types"] = ["full_attention"] * shape["num_hidden_layers"]
    return config | {"tie_word_embeddings": shape.get("tie_word_embeddings", False)}


def derive_draft_shape(target: Config) -> Config:
    """Follows the published drafts: the target's widths, and evenly spaced auxiliary layers."""
    layer_count = target["num_hidden_layers"]
    layers = np.linspace(1, layer_count - 3, min(DEFAULT_DRAFT_LAYER_COUNT, layer_count // 2 - 1))
    return target | {
        "num_hidden_layers": DEFAULT_DRAFT_LAYER_COUNT,
        "tie_word_embeddings": False,
        "dflash_config": {"target_layer_ids": [round(layer) for layer in layers]},
    }


def make_draft_config(demo_config: Config, shape: Config, target: Config) -> Config:
    config = apply_shape(demo_config, shape, "draft")
    for key in "hidden_size", "vocab_size":
        if config[key] != target[key]:
            raise ValueError(f"the draft's {key} is {config[key]}, the target's {target[key]}")
    layers = shape.get("dflash_config", {}).get("target_layer_ids", [])
    layer_count = target["num_hidden_layers"]
    is_ascending = len(layers) > 1 and layers == sorted(layers)
    if not (is_ascending and 0 <= layers[0] <= layers[1] - 2 and layers[-1] < layer_count - 1):
        raise ValueError(
            f"the draft's target_layer_ids are {layers}: they must ascend, the first two must "
            f"differ by at least 2, and all must be below the target's last, {layer_count - 1}"
        )
    config["dflash_config"] = config["dflash_config"] | {"target_layer_ids": layers}
    return config | {"num_target_layers": layer_count}


def write_model(source: Path, directory: Path, config: Config, tensors: list[LazyTensor]) -> None:
    directory.mkdir(parents=True)
    write_safetensors(directory, tensors)
    for path in source.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            shutil.copyfile(path, directory / path.name)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_pair(options: argparse.Namespace) -> None:
    demo_target, demo_draft = options.demo / "target", options.demo / "dflash"
    target = apply_shape(read_config(demo_target), read_config(options.config), "target")
    shape = read_config(options.draft) if options.draft else derive_draft_shape(target)
    draft = make_draft_config(read_config(demo_draft), shape, target)
    output_directory = options.output_directory
    if output_directory.exists() and any(output_directory.iterdir()):
        raise ValueError(f"{output_directory} is not empty")
    aux_layers = draft["dflash_config"]["target_layer_ids"]
    models = [
        (demo_target, target, [*expand_target(read_safetensors(demo_target), target, aux_layers)]),
        (demo_draft, draft, [*expand_draft(read_safetensors(demo_draft), draft)]),
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as executor:
        futures = []
        for source, config, tensors in models:
            path = output_directory / source.name
            futures.append(executor.submit(write_model, source, path, config, tensors))
            if options.gguf:
                path = path.with_suffix(".gguf")
                futures.append(executor.submit(write_gguf, path, config, tensors, demo_target))
        for future in futures:
            future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the target's shape: a dense Qwen3's config.json")
    parser.add_argument("output_directory", type=Path, help="must be empty, or not exist")
    parser.add_argument(
        "--draft", type=Path, help="the draft's config.json (default: 5 layers as the target's)"
    )
    parser.add_argument(
        "--gguf",
        action="store_true",
        help="also write target.gguf and dflash.gguf; needs the gguf package",
    )
    default_demo = Path(__file__).resolve().parent.parent.parent / "models" / "demo"
    parser.add_argument("--demo", type=Path, default=default_demo, help="the demo pair's directory")
    try:
        write_pair(parser.parse_args())
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"expand_pair.py: {error}")


if __name__ == "__main__":
    main()
