"""Records the accepted tokens per round of the authors' rejection sampling at temperature 1.

Usage: acceptance.py REPLIES > acceptance.json. Arithmetic is float32 on the BF16 weights.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import dflash.model as reference
import torch
from corpus import ANIMALS
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
MAX_NEW_TOKENS = 96

reference._cuda_time = time.perf_counter
tokenizer = AutoTokenizer.from_pretrained(HERE / "target")
target = AutoModelForCausalLM.from_pretrained(HERE / "target", dtype=torch.float32)
draft = reference.DFlashDraftModel.from_pretrained(HERE / "dflash", dtype=torch.float32)


def make_story_prompt(animal: str) -> list[int]:
    chat = [{"role": "user", "content": f"Tell me a story about the {animal}."}]
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    return tokenizer.encode(text)


def measure_acceptance(prompts: list[list[int]], reply_count: int) -> dict[str, Any]:
    """Cycles through `prompts`. A reply's first token comes from prefill, and is not counted."""
    lengths = []
    for i in range(reply_count):
        prompt, eos_token_ids = prompts[i % len(prompts)], target.generation_config.eos_token_id
        run = reference.dflash_generate(
            draft,
            target,
            torch.tensor([prompt]),
            MAX_NEW_TOKENS,
            eos_token_ids,
            1.0,
            return_stats=True,
        )
        lengths += run.acceptance_lengths
    counts = {"replies": reply_count, "tokens": sum(lengths), "rounds": len(lengths)}
    return {**counts, "max_new_tokens": MAX_NEW_TOKENS, "prompts": prompts}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sets = {
        "golden": [case["prompt_ids"] for case in json.loads((HERE / "golden.json").read_text())],
        "stories": [make_story_prompt(animal) for animal in ANIMALS],
    }
    print(
        json.dumps(
            {name: measure_acceptance(prompts, int(sys.argv[1])) for name, prompts in sets.items()}
        )
    )
