"""Trains the tiny Qwen3.5 hybrid and its draft on the demo pair's corpus and tokenizer.

Usage: train.py target | dflash

Training is short, so that draft tokens are often accepted and often rejected.
"""

import importlib
import random
import sys
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel
from safetensors.torch import save_file
from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig, Qwen3Config

HERE = Path(__file__).parent
DEMO = HERE.parents[2] / "models" / "demo"
sys.path.insert(0, str(DEMO))
demo = importlib.import_module("train")

TOKENIZER = AutoTokenizer.from_pretrained(DEMO / "target")
LAYERS = ["linear_attention", "full_attention", "linear_attention"]
SHAPE = {
    "vocab_size": demo.SHAPE["vocab_size"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
}


def train_target(rng):
    config = Qwen3_5TextConfig(
        **SHAPE,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        num_attention_heads=1,
        head_dim=256,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=TOKENIZER.eos_token_id,
        use_cache=False,
    )
    model = Qwen3_5ForCausalLM(config)
    for name, value in model.named_parameters():
        if name.endswith("A_log"):
            value.data = torch.tensor(
                [-4.0, -2.0]
            )  # slow decay, so that a wrong state is detectable

    def loss():
        ids, labels = demo.make_batch(TOKENIZER, rng, 6)
        return model(ids[:, :128], labels=labels[:, :128]).loss

    demo.fit(model, loss, 900)
    model.bfloat16().save_pretrained(HERE / "target")


def train_draft(rng):
    target = Qwen3_5ForCausalLM.from_pretrained(HERE / "target", dtype=torch.float32)
    config = Qwen3Config(
        **SHAPE,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=64,
        block_size=8,
        num_target_layers=len(LAYERS),
        dflash_config={"target_layer_ids": [0, 1], "mask_token_id": demo.MASK_TOKEN},
        architectures=["DFlashDraftModel"],
        dtype="bfloat16",
    )
    draft = DFlashDraftModel(config).float()
    target.requires_grad_(False)
    demo.fit(
        draft,
        lambda: demo.compute_block_loss(draft, target, *demo.make_batch(TOKENIZER, rng, 6)),
        700,
    )
    config.save_pretrained(HERE / "dflash")
    tensors = {key: value.bfloat16() for key, value in draft.state_dict().items()}
    save_file(tensors, HERE / "dflash" / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.manual_seed(0)
    {"target": train_target, "dflash": train_draft}[sys.argv[1]](random.Random(0))
