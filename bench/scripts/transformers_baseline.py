"""Times transformers' greedy decoding of one stream, on random BF16 weights.

Usage: transformers_baseline.py CONFIG.json DEVICE OUTPUT.json
"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

INPUT_LENGTH, OUTPUT_LENGTH = 64, 128


def main(config_path: str, device: str, output_path: str) -> None:
    config = transformers.AutoConfig.for_model(**json.loads(Path(config_path).read_text()))
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        prompt = torch.randint(config.vocab_size, (1, INPUT_LENGTH))

    def time_generation_s(token_count: int) -> float:
        start = time.perf_counter()
        ids = model.generate(
            prompt, min_new_tokens=token_count, max_new_tokens=token_count
        ).tolist()
        assert len(ids[0]) == INPUT_LENGTH + token_count
        return time.perf_counter() - start

    time_generation_s(8)
    result = {
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "dtype": str(model.dtype),
        "tok_s": OUTPUT_LENGTH / time_generation_s(OUTPUT_LENGTH),
    }
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    print(result)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
