"""SmolLM2's published weights answer over HTTP with transformers' tokens, on both tuned paths."""

import shutil

import pytest
from harness import GALLOP, GALLOP_SIM, SMOLLM2, download_model, serve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MESSAGES = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]
# The program, --device and the output length. The simulator takes seconds per token.
PATHS = {
    "cpu": (GALLOP, "cpu", 24),
    "gpu": (GALLOP, "cuda", 24),
    "simulator": (GALLOP_SIM, "cuda", 4),
}


def compute_logprobs(directory, dtype, token_ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor([token_ids])).logits[0, :-1].float().log_softmax(-1)


@pytest.mark.parametrize("path", PATHS)
def test_greedy_tokens_and_logprobs_match_transformers(path):
    program, device, output_length = PATHS[path]
    if not program.exists() or (path == "gpu" and not shutil.which("nvidia-smi")):
        pytest.skip(f"needs a {path}")
    directory = download_model(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    sampling = {"temperature": 0, "max_new_tokens": output_length}
    body = {
        "text": text,
        "sampling_params": sampling,
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    with serve(directory, "--device", device, program=program) as server:
        reply = server.json("/generate", body)

    token_ids = tokenizer.encode(text) + reply["output_ids"]
    expected = compute_logprobs(directory, torch.float32, token_ids)
    assert reply["output_ids"] == expected.argmax(-1)[-output_length:].tolist()

    # The limit is the error of transformers' own BF16 run.
    next_ids = torch.tensor(token_ids[1:])[:, None]
    expected = expected.gather(1, next_ids)[:, 0]
    in_bf16 = compute_logprobs(directory, torch.bfloat16, token_ids).gather(1, next_ids)[:, 0]
    meta = reply["meta_info"]
    scored = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    error = (torch.tensor([entry[0] for entry in scored]) - expected).abs()
    bf16_error = (in_bf16 - expected).abs()
    print(f"{path}: {reply['text']!r}; error mean {error.mean():.4f}, max {error.max():.4f}")
    print(f"transformers in BF16: mean {bf16_error.mean():.4f}, max {bf16_error.max():.4f}")
    assert error.mean() <= bf16_error.mean()
    assert error.max() <= bf16_error.max()
