"""Measures how far gallop and llama.cpp are from transformers in float32, on the same GGUF files.

At each position of the texts, an engine reports its top 20 logprobs. The result is the mean KL
divergence over those tokens and one class for all others: a lower bound on the full divergence.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from cpu_peers import Server, serve

TOP_COUNT, CHUNK_TOKENS = 20, 512

TopLogprobs = dict[int, float]  # logprobs by token id


def query_gallop(server: Server, ids: list[int]) -> list[TopLogprobs]:
    body = {"input_ids": ids, "return_logprob": True, "top_logprobs_num": TOP_COUNT}
    body |= {"logprob_start_len": 0, "sampling_params": {"max_new_tokens": 1}}
    tops = json.load(server.open("/generate", body))["meta_info"]["input_top_logprobs"]
    return [{token: logprob for logprob, token, _ in top} for top in tops[1:]]


def query_llama_cpp(server: Server, ids: list[int]) -> list[TopLogprobs]:
    """Sends one request per position, because llama.cpp has no prompt logprobs.

    logit_bias forces a letter, because it returns no logprobs for invalid UTF-8.
    """
    tops = []
    for end in range(1, len(ids)):
        body = {
            "prompt": ids[:end],
            "n_predict": 1,
            "n_probs": TOP_COUNT,
            "logit_bias": [["a", 100]],
        }
        (step,) = json.load(server.open("/completion", body))["completion_probabilities"]
        tops.append({entry["id"]: entry["logprob"] for entry in step["top_logprobs"]})
    return tops


def compute_kl_divergence(expected: torch.Tensor, top: TopLogprobs) -> float:
    def append_remainder(logprobs: torch.Tensor) -> torch.Tensor:
        probabilities = logprobs.double().exp()
        return torch.cat([probabilities, (1 - probabilities.sum()).clamp(min=1e-6)[None]])

    p, q = append_remainder(expected[list(top)]), append_remainder(torch.tensor(list(top.values())))
    return float((p * (p / q).log() - p + q).sum())  # q - p cancels normalization errors.


def measure_divergences(
    command: list[str],
    query: Callable[[Server, list[int]], list[TopLogprobs]],
    chunks: list[tuple[list[int], torch.Tensor]],
) -> list[float]:
    with serve(command) as server:
        return [
            compute_kl_divergence(row, top)
            for ids, expected in chunks
            for row, top in zip(expected, query(server, ids), strict=True)
        ]


def score_texts(
    name: str, texts: list[Path], token_count: int
) -> list[tuple[list[int], torch.Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chunks = []
    for path in texts:
        ids = tokenizer.encode(path.read_text(encoding="utf-8"))[:token_count]
        for first in range(0, len(ids) - 1, CHUNK_TOKENS):
            chunk = ids[first : first + CHUNK_TOKENS]
            with torch.no_grad():
                chunks.append((chunk, model(torch.tensor([chunk])).logits[0, :-1].log_softmax(-1)))
    return chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the directory or hub name that the files were made from")
    parser.add_argument("gguf", nargs="+")
    parser.add_argument("--text", type=Path, action="append", required=True, help="repeatable")
    parser.add_argument("--tokens", type=int, default=4096, help="from each text")
    parser.add_argument("--gallop", default="build/gallop", help="path of the gallop executable")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="directory with llama-server")
    args = parser.parse_args()
    chunks = score_texts(args.model, args.text, args.tokens)
    print("| File | gallop | llama.cpp | Ratio, with its standard error |\n|---|---|---|---|")
    for gguf in args.gguf:
        gallop_values = measure_divergences(
            [args.gallop, "serve", gguf, "--device", "cpu"], query_gallop, chunks
        )
        peer = [str(args.llama_cpp / "llama-server"), "-m", gguf, "-np", "1", "-c", "2048"]
        peer_values = measure_divergences(peer, query_llama_cpp, chunks)
        mean, peer_mean = statistics.fmean(gallop_values), statistics.fmean(peer_values)
        ratio = mean / peer_mean
        residual_std = statistics.stdev(
            a - ratio * b for a, b in zip(gallop_values, peer_values, strict=True)
        )
        standard_error = residual_std / len(gallop_values) ** 0.5 / peer_mean
        columns = f"{mean:.3g} | {peer_mean:.3g} | {ratio:.2f} ± {standard_error:.2f}"
        print(f"| {Path(gguf).name} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
