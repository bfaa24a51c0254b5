"""Writes small valid inputs for each fuzzer. Usage: seeds.py DIRECTORY"""

import json
import random
import sys
from pathlib import Path

import gguf
import numpy as np
from checkpoints import (
    add_module_prefix,
    make_quantization_config,
    quantize_fp8,
    quantize_int4,
    write_gguf,
    write_safetensors,
)
from harness import DEMO
from jinja_samples import EXPRESSIONS, STATEMENTS
from schemas import random_schema
from server_seeds import write_output_seeds, write_request_seeds

WEIGHTS = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def write_safetensors_seeds(directory):
    plain = {"a": WEIGHTS[:2, :4], "b": WEIGHTS[0].astype(np.float16), "d2t": np.arange(3)}
    write_safetensors(directory / "plain", plain)
    (directory / "index").write_text(json.dumps({"weight_map": {"a": "x/1", "b": "2", "c": "2"}}))
    for packing in "fp8", "awq", "gptq":
        tensors, _ = (
            quantize_fp8(WEIGHTS) if packing == "fp8" else quantize_int4(WEIGHTS, packing, 32)
        )
        path = directory / packing
        write_safetensors(path, add_module_prefix("m", tensors))
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        config = json.dumps({"quantization_config": make_quantization_config(packing, 32)}).encode()
        path.write_bytes(b"\0".join([config, data[8:end], data[end:]]))


def write_gguf_seeds(directory):
    def make_blocks(kind, *shape):
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
        return np.ones((*shape, block_bytes), np.uint8), kind

    sizes = {".block_count": 2, ".context_length": 64, ".embedding_length": 128}
    sizes |= {".feed_forward_length": 32, ".attention.head_count": 2, "general.alignment": 32}
    sizes |= {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.mask_token_id": 1}
    yarn = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.dimension_count": 64}
    draft = {".target_layers": [1, 2], ".block_size": 4, ".attention.sliding_window": 8}
    draft |= {".attention.sliding_window_pattern": [True, False], ".selector_rank": 16}
    hybrid = {".nextn_predict_layers": 1, ".ssm.inner_size": 256, ".ssm.time_step_rank": 2}
    kinds = ["Q8_0", "Q4_1", "Q5_0", "IQ4_NL", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS"]
    for architecture, keys, tensors in [
        (
            "llama",
            yarn,
            {"blk.0.attn_q.weight": make_blocks("Q4_0", 64), "rope_freqs.weight": WEIGHTS[0, :32]},
        ),
        (
            "qwen3",
            {"split.count": 1},
            {f"blk.{i}.ffn_up.weight": make_blocks(x, 1) for i, x in enumerate(kinds)},
        ),
        (
            "qwen35moe",
            hybrid,
            {"blk.0.ffn_up_exps.weight": make_blocks("Q8_0", 2, 2), "blk.1.ssm_a": WEIGHTS[0]},
        ),
        ("dflash", draft, {"fc.weight": make_blocks("Q4_K", 2), "token_embd.weight": WEIGHTS[:2]}),
    ]:
        write_gguf(directory / architecture, architecture, sizes | keys, tensors)


def write_tokenizer_seeds(directory):
    text = "ab  abab's <s> [x]\n12345 e\u0323\u0301 \u1100\u1161\u11a8 \u4e16 <|im_end|><think>"
    (directory / "text").write_text(text)
    spec = json.loads((DEMO / "target" / "tokenizer.json").read_text())
    vocab = {piece: id for id, piece in enumerate(["a", "b", "ab", "\u0120", "\u0120ab", '"'])}
    spec["model"] = {"vocab": vocab, "merges": [["a", "b"], "\u0120 ab"], "ignore_merges": True}
    spec["added_tokens"] = [
        {"id": 6, "content": "<s>", "special": True, "lstrip": True, "rstrip": True},
        {"id": 7, "content": "[x]", "normalized": True, "single_word": True},
    ]
    spec["pre_tokenizer"]["pretokenizers"].insert(0, {"type": "Digits"})
    spec["post_processor"]["single"].append({"SpecialToken": {"id": "s"}})
    spec["post_processor"]["special_tokens"] = {"s": {"ids": [6]}}
    (directory / "file").write_text(f"{json.dumps(spec)}\0{text}")


def write_jinja_seeds(directory):
    templates = [(DEMO / "target" / "chat_template.jinja").read_text(), *STATEMENTS]
    templates += [f"{{{{ {line} }}}}" for line in EXPRESSIONS]
    for i, template in enumerate(templates):
        (directory / str(i)).write_text(template)


def write_schema_seeds(directory):
    rng = random.Random(0)
    pattern = r"^(?=.{2,9}$)(?<n>[^\W\x41-\u{5a}]+?|\p{Nd}|\ud83d\ude00)(?:-|$)"
    schemas = [random_schema(rng) for _ in range(300)] + [{"type": "string", "pattern": pattern}]
    schemas += [{"$defs": {"a/b": [{"minimum": 1e-7}]}, "$ref": "#/$defs/a~1%62/0", "not": False}]
    for i, schema in enumerate(schemas):
        (directory / str(i)).write_text(json.dumps(schema, separators=(",", ":")))


MODEL_SEEDS = write_safetensors_seeds, write_gguf_seeds, write_tokenizer_seeds, write_jinja_seeds
for write_seeds in *MODEL_SEEDS, write_schema_seeds, write_output_seeds, write_request_seeds:
    name = write_seeds.__name__.removeprefix("write_").removesuffix("_seeds")
    corpus = Path(sys.argv[1], name)
    corpus.mkdir(parents=True, exist_ok=True)
    write_seeds(corpus)
