"""Trains the tiny target and its three drafts. Needs torch, transformers and dflash.

Usage: train.py target | dflash | dflash-sliding | dflash2
"""

import math
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from corpus import make_conversation
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import save_file
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

HERE = Path(__file__).parent
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SHAPE = {
    "vocab_size": 768,  # more rows than the tokenizer has tokens, as in Qwen3
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
TARGET_LAYERS, MASK_TOKEN, ANCHORS = 4, 767, 6
MIXED_LAYERS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 24,
}
DRAFTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "dflash": ({"block_size": 16}, {"target_layer_ids": [0, 2]}),
    "dflash-sliding": (MIXED_LAYERS, {"target_layer_ids": [0, 1, 2], "block_size": 10}),
    "dflash2": (
        {
            **MIXED_LAYERS,
            "layer_types": ["sliding_attention"] * 2,
            "sliding_window": 48,
            "is_causal": False,
        },
        {"target_layer_ids": [1, 2], "block_size": 8, "conv_kernel_size": 2, "conv_group_size": 16}
        | {"selector_rank": 32, "selector_top_k": 16},
    ),
}


def train_tokenizer(rng: random.Random) -> PreTrainedTokenizerFast:
    bpe = Tokenizer(models.BPE())
    bpe.normalizer, bpe.decoder = normalizers.NFC(), decoders.ByteLevel()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    # ASCII only, so that every other character is split across tokens.
    texts = (
        m["content"].encode("ascii", "ignore").decode()
        for _ in range(3000)
        for m in make_conversation(rng)["conversation"]
    )
    tool_text = (
        'system user assistant {"type": "function", "name": "get_weather", '
        '"parameters": "properties" "required"'
    )
    bpe.train_from_iterator(
        [*texts, *[tool_text + ' "arguments": {"city": "string" "object"'] * 500],
        trainers.BpeTrainer(
            vocab_size=720,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = [
        "<tool_call>",
        "</tool_call>",
        "<tool_response>",
        "</tool_response>",
        "<think>",
        "</think>",
    ]
    bpe.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    template = (HERE / "target" / "chat_template.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def make_batch(
    tokenizer: PreTrainedTokenizerFast, rng: random.Random, size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and labels (-100 on padding)."""
    texts = [
        tokenizer.apply_chat_template(**make_conversation(rng), tokenize=False) for _ in range(size)
    ]
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=192, return_tensors="pt")
    return encoded.input_ids, encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)


def fit(model: torch.nn.Module, compute_batch_loss: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(
            (step + 1) / 40, 0.52 + 0.48 * math.cos(math.pi * step / steps)
        )
        loss = compute_batch_loss()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0 or step == steps - 1:
            print(step, round(loss.item(), 3), flush=True)


def train_target(rng: random.Random) -> None:
    tokenizer = train_tokenizer(rng)
    eos_token_ids = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    think, newline = tokenizer.encode("<think>\n")
    model = Qwen3ForCausalLM(
        Qwen3Config(
            **SHAPE,
            num_hidden_layers=TARGET_LAYERS,
            tie_word_embeddings=True,
            eos_token_id=eos_token_ids[0],
        )
    )

    def loss() -> torch.Tensor:
        ids, labels = make_batch(tokenizer, rng, 12)
        # An empty think block comes from the prompt; the model must not learn to write one.
        labels[:, 2:][(ids[:, :-2] == think) & (ids[:, 2:] == newline)] = -100
        return model(ids, labels=labels).loss

    fit(model, loss, 3000)
    model.generation_config = GenerationConfig(
        eos_token_id=eos_token_ids, do_sample=True, temperature=0.6, top_k=20, top_p=0.95
    )
    model.bfloat16().save_pretrained(HERE / "target")
    tokenizer.save_pretrained(HERE / "target")


def compute_block_loss(
    draft: DFlashDraftModel, target: Qwen3ForCausalLM, ids: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Masks a block after each of several random anchors; each sees only the text before it."""
    n, block = len(ids), draft.block_size
    with torch.no_grad():
        aux_hidden = extract_context_feature(
            target.model(ids, output_hidden_states=True).hidden_states, draft.target_layer_ids
        )
    lengths = (labels >= 0).sum(1, keepdim=True)
    anchors = (8 + torch.rand(n, ANCHORS) * (lengths - 10)).long().flatten()
    rows = anchors[:, None] + torch.arange(block)
    block_labels = (
        torch.nn.functional.pad(labels, (0, block), value=-100)
        .repeat_interleave(ANCHORS, 0)
        .gather(1, rows)
    )
    tokens = torch.where(torch.arange(block) == 0, block_labels, MASK_TOKEN)

    # Each block gets the same number of context rows: those just before its anchor.
    past = anchors[:, None] + torch.arange(-64, 0)
    context = draft.hidden_norm(draft.fc(aux_hidden))[
        torch.arange(n).repeat_interleave(ANCHORS)[:, None], past.clamp(min=0)
    ]
    keys = torch.cat([past, rows], 1)
    distance = rows[:, :, None] - keys[:, None, :]
    hidden = target.model.embed_tokens(tokens)
    rotation = draft.rotary_emb(hidden, keys)
    for layer in draft.layers:
        visible = (keys[:, None, :] >= 0) & (
            distance.abs() < (layer.self_attn.sliding_window or 1 << 30)
        )
        if layer.self_attn.is_causal:
            visible &= distance >= 0
        hidden = layer(
            target_hidden=context,
            hidden_states=hidden,
            attention_mask=visible[:, None],
            position_embeddings=rotation,
        )
    hidden = draft.norm(hidden)[:, 1:]
    logits = target.lm_head(hidden)
    loss = cross_entropy(logits.transpose(1, 2), block_labels[:, 1:])
    if isinstance(draft, DFlash2DraftModel):
        selector = draft.candidate_selector
        edge = selector.predecessor_codebook(
            block_labels[:, :-1].clamp(min=0)
        ) * selector.hidden_projection(hidden)
        loss = loss + cross_entropy(
            (logits + edge @ selector.successor_codebook.weight.T).transpose(1, 2),
            block_labels[:, 1:],
        )
    return loss


def train_draft(name: str, rng: random.Random) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(HERE / "target")
    target = Qwen3ForCausalLM.from_pretrained(HERE / "target", dtype=torch.float32).requires_grad_(
        False
    )
    top, nested = DRAFTS[name]
    draft_class = DFlash2DraftModel if name == "dflash2" else DFlashDraftModel
    config = Qwen3Config(
        **SHAPE
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e6 if name == "dflash" else 1e4,
            }
        },
        **top,
        num_hidden_layers=2,
        num_target_layers=TARGET_LAYERS,
        dflash_config=nested | {"mask_token_id": MASK_TOKEN},
        architectures=[draft_class.__name__],
        dtype="bfloat16",
    )
    draft = draft_class(config).float()
    for key, value in draft.named_parameters():
        if key.endswith("base_kernel"):
            value.data.zero_()[:, 0] = 1
    fit(draft, lambda: compute_block_loss(draft, target, *make_batch(tokenizer, rng, 8)), 1200)
    config.save_pretrained(HERE / name)
    tensors = {
        key.replace("codebook.weight", "codebook"): value.bfloat16()
        for key, value in draft.state_dict().items()
    }
    save_file(tensors, HERE / name / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "target":
        train_target(random.Random(0))
    else:
        train_draft(sys.argv[1], random.Random(1))
