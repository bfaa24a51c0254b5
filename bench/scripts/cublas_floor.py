"""Times a dense model's matmuls alone, through cuBLAS in a CUDA graph.

That is a lower bound on the step time of any engine that multiplies BF16 weights with cuBLAS.
Usage: cublas_floor.py CONFIG.json CUDA_DEVICE OUTPUT.json
"""

import json
import statistics
import sys
from pathlib import Path

import torch

ROW_COUNTS = 1, 16, 32, 64, 128, 256, 512, 1024, 2048
TIMED_LAYER_COUNT = 6  # Their weights must far exceed the L2 cache.
WARMUP_COUNT, SAMPLE_COUNT = 3, 15


def time_matmuls_ms(weights: list[torch.Tensor], row_count: int) -> float:
    inputs = [weight.new_empty(row_count, weight.shape[1]).normal_() for weight in weights]

    def run_matmuls() -> None:
        for rows, weight in zip(inputs, weights, strict=True):
            torch.nn.functional.linear(rows, weight)

    run_matmuls()  # cuBLAS cannot initialise during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_matmuls()
    # All replays are queued before any is awaited, so no sample includes launch latency.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(WARMUP_COUNT + SAMPLE_COUNT)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    indices = range(WARMUP_COUNT, len(events))
    return statistics.median(events[i - 1].elapsed_time(events[i]) for i in indices)


def main(config_path: str, device: str, output_path: str) -> None:
    config = json.loads(Path(config_path).read_bytes())
    hidden_size, intermediate_size = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden_size // config["num_attention_heads"]
    query_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    shapes = [(query_size + 2 * kv_size, hidden_size), (hidden_size, query_size)]
    shapes += [(2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)]
    *layers, lm_head = (
        torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
        for shape in [*shapes * TIMED_LAYER_COUNT, (config["vocab_size"], hidden_size)]
    )
    pass_ms = {}
    for row_count in ROW_COUNTS:
        layer_ms = time_matmuls_ms(layers, row_count) / TIMED_LAYER_COUNT
        head_ms = time_matmuls_ms([lm_head], row_count)
        pass_ms[row_count] = config["num_hidden_layers"] * layer_ms + head_ms
        print(
            f"{row_count:5d} rows: layer {layer_ms * 1e3:7.1f} us, LM head {head_ms:.2f} ms, "
            f"pass {pass_ms[row_count]:.2f} ms"
        )
    Path(output_path).write_text(json.dumps({"pass_ms": pass_ms}, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
