"""Compares gallop's logprobs with transformers', on two seeded layers of a config's real widths.

The reference is transformers in float32. gallop passes if it is about as close to that as
transformers in BF16 is, since both round the same operands to BF16 and differ in where they do.
Usage: compare_logprobs.py CONFIG.json DEVICE OUTPUT.json TOKENIZER_DIRECTORY GALLOP_COMMAND...
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import torch
import transformers

LAYER_COUNT, MAX_VOCAB_SIZE, TOP_COUNT = 2, 16384, 5
PROMPT_LENGTHS, OUTPUT_LENGTH = (9, 70, 333), 48
# Limits on gallop's error over transformers' BF16 error. Two independent roundings of the same size
# give a ratio near 1, and a sample's maximum varies more than its median or mean.
RATIO_LIMITS = {"median": 1.5, "mean": 1.5, "max": 2.0}
# A wrong kernel moves these logprobs by about 1. Above this, BF16's own error could hide one.
MAX_BF16_MEDIAN_ERROR = 0.1


def create_model(config_path: Path, device: str) -> Any:
    """Returns a BF16 model in which each sublayer's output is as large as the residual."""
    fields = json.loads(config_path.read_bytes())
    fields.pop("layer_types", None)
    if "full_attention_interval" in fields:
        fields["layer_types"] = ["linear_attention", "full_attention"]
        fields["full_attention_interval"] = LAYER_COUNT
    fields["num_hidden_layers"] = LAYER_COUNT
    fields["vocab_size"] = min(fields["vocab_size"], MAX_VOCAB_SIZE)
    config = transformers.AutoConfig.for_model(**fields)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.normal_(-2.5, 1)  # Slow decay, so that the recurrent state matters.
        elif weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
        else:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
    return model.eval()


def generate_replies(command: list[str], prompts: list[list[int]]) -> list[dict[str, Any]]:
    request = {"input_ids": prompts, "return_logprob": True, "logprob_start_len": 0}
    sampling = {"temperature": 0, "max_new_tokens": OUTPUT_LENGTH, "ignore_eos": True}
    body = json.dumps(request | {"top_logprobs_num": TOP_COUNT, "sampling_params": sampling})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            for line in server.stderr or []:
                print(line, end="", flush=True)
                if ready := re.search(r"ready at (http://\S+)", line):
                    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    headers = {"Content-Type": "application/json"}
                    post = urllib.request.Request(f"{ready[1]}/generate", body.encode(), headers)
                    with opener.open(post) as response:
                        return json.load(response)
            sys.exit(f"gallop exited with status {server.wait()} before it was ready")
        finally:
            server.terminate()
            print(server.communicate()[1], end="")


def compute_logprobs(model: Any, sequences: list[list[int]], ids: torch.Tensor) -> torch.Tensor:
    """Returns the logprobs of ids, which has one row for each token of each sequence."""
    with torch.no_grad():
        inputs = [torch.tensor([sequence], device=model.device) for sequence in sequences]
        logits = torch.cat([model(x, use_cache=False).logits[0] for x in inputs])
    return logits.float().log_softmax(-1).cpu().gather(1, ids)


def compare_errors(
    gallop_errors: torch.Tensor, bf16_errors: torch.Tensor, has_experts: bool
) -> dict[str, dict[str, Any]]:
    results = {}
    for statistic, limit in RATIO_LIMITS.items():
        # In either engine, rounding can route a token to another expert, with an error of any size.
        if not (has_experts and statistic == "max"):
            gallop, bf16 = (getattr(x, statistic)().item() for x in (gallop_errors, bf16_errors))
            is_sensitive = statistic != "median" or bf16 <= MAX_BF16_MEDIAN_ERROR
            passed = is_sensitive and gallop <= limit * bf16
            results[statistic] = {"gallop": gallop, "bf16": bf16, "limit": limit, "passed": passed}
    return results


def main(config_path: str, device: str, output_path: str, tokenizer: str, *gallop: str) -> int:
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    model = create_model(Path(config_path), device)
    prompts = [torch.randint(model.config.vocab_size, (n,)).tolist() for n in PROMPT_LENGTHS]
    with tempfile.TemporaryDirectory(dir=Path(output_path).parent) as directory:
        model.save_pretrained(directory)
        for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
            shutil.copyfile(Path(tokenizer, name), Path(directory, name))
        command = [*gallop, "serve", directory, "--device", device, "--port", "0"]
        command += ["--max-seq-len", "512", "--max-total-tokens", "2048"]
        command += ["--max-running-requests", str(len(prompts))]
        replies = generate_replies(command, prompts)

    sequences, rows, phases = [], [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        sequences.append(prompt + reply["output_ids"][:-1])
        meta = reply["meta_info"]
        rows += meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        phases += ["prefill"] * len(prompt) + ["decode"] * (OUTPUT_LENGTH - 1)
    actual = torch.tensor([[entry[0] for entry in row] for row in rows])
    ids = torch.tensor([[entry[1] for entry in row] for row in rows])
    bf16 = compute_logprobs(model, sequences, ids)
    expected = compute_logprobs(model.float(), sequences, ids)

    has_experts = bool(getattr(model.config, "num_experts", 0))
    results = {}
    print(f"Error of the top {TOP_COUNT} logprobs against transformers in float32:")
    for phase in "prefill", "decode":
        mask = torch.tensor([phase == other for other in phases])
        errors = (actual - expected)[mask].abs(), (bf16 - expected)[mask].abs()
        results[phase] = compare_errors(*errors, has_experts)
        for statistic, x in results[phase].items():
            print(
                f"{phase:7} {statistic:6}: gallop {x['gallop']:.5f}, transformers in BF16 "
                f"{x['bf16']:.5f}, limit {x['limit']}x: {'passed' if x['passed'] else 'FAILED'}"
            )
    Path(output_path).write_text(json.dumps(results, indent=1) + "\n")
    return int(not all(x["passed"] for result in results.values() for x in result.values()))


if __name__ == "__main__":
    if len(sys.argv) < 6:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
