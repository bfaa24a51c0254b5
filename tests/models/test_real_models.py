"""Models of real size against transformers. The tolerance is the error of its own BF16 run."""

import json
import shutil

import numpy as np
import openai
import pytest
from harness import SMOLLM2, download_model, get_public_path, serve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

QUESTIONS = [
    "Explain in a few sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "A train leaves at 3 pm and travels 120 km at 60 km/h. When does it arrive?",
]


def compute_reference_logprobs(directory, dtype, sequences):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    with torch.inference_mode():
        logits = [model(torch.tensor([ids])).logits[0].float() for ids in sequences]
    return [rows.log_softmax(-1).numpy() for rows in logits]


def assert_as_close_as_bf16(directory, server, output_length):
    """Compares the five likeliest tokens after each prompt token and each generated one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    sequences, tops = [], []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        options = {"temperature": 0, "max_new_tokens": output_length}
        scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
        reply = server.json("/generate", {"text": text, "sampling_params": options, **scores})
        meta = reply["meta_info"]
        sequences.append(tokenizer.encode(text) + reply["output_ids"][:-1])
        tops.append(
            np.array(
                [
                    [entry[:2] for entry in top]
                    for top in meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
                ]
            )
        )

    def gather_top_logprobs(logprobs):
        pairs = zip(logprobs, tops, strict=True)
        return np.concatenate(
            [np.take_along_axis(rows, top[..., 1].astype(int), 1) for rows, top in pairs]
        )

    expected = gather_top_logprobs(compute_reference_logprobs(directory, torch.float32, sequences))
    bf16_errors = abs(
        gather_top_logprobs(compute_reference_logprobs(directory, torch.bfloat16, sequences))
        - expected
    )
    gallop_errors = abs(np.concatenate(tops)[..., 0] - expected)
    print(f"gallop error: mean {gallop_errors.mean():.4f}, max {gallop_errors.max():.3f}")
    print(f"transformers in BF16: mean {bf16_errors.mean():.4f}, max {bf16_errors.max():.3f}")
    assert gallop_errors.mean() <= bf16_errors.mean()
    assert gallop_errors.max() <= bf16_errors.max()


def check_conversation(server, **options):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    messages, replies = [], []
    for text in ["What is the capital of France?", "And of Italy?"]:
        messages.append({"role": "user", "content": text})
        completion = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=60, **options
        )
        replies.append(completion.choices[0].message.content)
        messages.append({"role": "assistant", "content": replies[-1]})
    assert "Paris" in replies[0]
    assert "Rome" in replies[1]
    assert completion.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("name", [SMOLLM2, "Qwen/Qwen3-0.6B"])
def test_published_model(name):
    directory = download_model(name)
    with serve(name) as server:
        check_conversation(server, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert_as_close_as_bf16(directory, server, 48)


def test_random_weights_at_the_shape_of_qwen3(tmp_path):
    shutil.copytree(
        get_public_path("qwen3-tokenizer"),
        tmp_path,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    config = transformers.Qwen3Config(
        **json.loads(get_public_path("configs/Qwen3-0.6B.json").read_text())
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(tmp_path, max_shard_size="500MB")
    del model
    try:
        with serve(tmp_path) as server:
            assert_as_close_as_bf16(tmp_path, server, 16)
    finally:
        shutil.rmtree(tmp_path)
