"""With no determinism flag, ids and logprob bits depend only on the request, on both backends."""

import json
import random
import shutil

import numpy as np
import pytest
from checkpoints import read_safetensors, write_model_directory
from harness import DEMO, GALLOP, GALLOP_SIM, ROOT, load_golden_cases, serve
from stages import get_ids_and_logprobs

HYBRID = ROOT / "tests" / "models" / "hybrid"
REQUEST_LENGTHS = ((9, 56), (45, 56), (110, 12), (230, 12))  # prompt and output tokens
EXPERT_COUNT = 4


def copy_tokenizer(directory):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DEMO / "target" / name, directory)


def write_moe_target(directory):
    """The demo target with each MLP as several perturbed experts, so its draft stays accurate."""
    generator = np.random.default_rng(0)
    config = json.loads((DEMO / "target" / "config.json").read_text())
    tensors = {}
    for name, weight in read_safetensors(DEMO / "target" / "model.safetensors").items():
        layer, is_mlp, projection = name.partition(".mlp.")
        if not is_mlp:
            tensors[name] = weight
            continue
        router = generator.normal(0, 0.1, (EXPERT_COUNT, config["hidden_size"]))
        tensors[f"{layer}.mlp.gate.weight"] = router.astype(np.float32)
        for expert in range(EXPERT_COUNT):
            perturbed = weight * generator.normal(1, 0.05, weight.shape)
            tensors[f"{layer}.mlp.experts.{expert}.{projection}"] = perturbed.astype(np.float32)
    config |= {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": EXPERT_COUNT,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": config["intermediate_size"],
        "norm_topk_prob": True,
    }
    write_model_directory(directory, config, tensors)


def prepare_pair(kind, directory):
    """Returns the target's arguments and the draft's directory."""
    if kind == "dense":
        return [DEMO / "target"], DEMO / "dflash"
    if kind == "quantized":
        return [DEMO / "target", "--quantize=q4"], DEMO / "dflash"
    if kind == "moe":
        write_moe_target(directory)
    else:
        shutil.copytree(HYBRID / "target", directory, dirs_exist_ok=True)
    copy_tokenizer(directory)
    return [directory], (DEMO if kind == "moe" else HYBRID) / "dflash"


def make_requests():
    """Each prompt ends with the tokens of a trained prompt. Odd requests sample."""
    generator = random.Random(0)
    requests = []
    for index, (length, output_length) in enumerate(REQUEST_LENGTHS):
        padding = [generator.randrange(700) for _ in range(length)]
        sampling = {
            "temperature": 0.8 * (index % 2),
            "sampling_seed": index,
            "max_new_tokens": output_length,
            "ignore_eos": True,
        }
        requests.append(((padding + load_golden_cases()[index]["prompt_ids"])[-length:], sampling))
    return requests


def generate_batch(server, requests):
    prompts, sampling = zip(*requests, strict=True)
    body = {"input_ids": prompts, "sampling_params": sampling}
    return server.json("/generate", body | {"return_logprob": True, "top_logprobs_num": 2})


def sum_meta(responses, key):
    return sum(response["meta_info"][key] for response in responses)


@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid", "quantized"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_output_bits_depend_only_on_the_request(device, kind, tmp_path):
    program = GALLOP_SIM if device == "cuda" else GALLOP
    if not program.exists():
        pytest.skip("the CUDA simulator is not built")
    target, draft = prepare_pair(kind, tmp_path)
    requests = make_requests()

    def start_server(*options):
        # The simulated device has little memory, and simulated steps are slow.
        limits = ["--max-running-requests=12", "--watchdog-timeout=600"]
        arguments = [*target, "--device", device, *limits, *options]
        return serve(*arguments, program=program, env={"GALLOP_SIM_DEVICES": "2"})

    with start_server("--speculate=off") as server:
        expected = get_ids_and_logprobs(
            generate_batch(server, [request])[0] for request in requests
        )

    with start_server("--draft", draft, "--max-batch-tokens=128") as server:
        assert get_ids_and_logprobs(generate_batch(server, requests)) == expected
        cached = generate_batch(server, requests)
        assert sum_meta(cached, "cached_tokens") > 0
        assert get_ids_and_logprobs(cached) == expected

    # The first two requests start in 4 pages of 16 tokens and grow to 12; the pool has 7.
    options = ["--speculate=tree", "--tree-nodes=4", "--pp=2", "--max-total-tokens=112"]
    with start_server("--draft", draft, "--max-batch-tokens=32", *options) as server:
        responses = generate_batch(server, requests[:2])
        assert get_ids_and_logprobs(responses) == expected[:2]
        assert sum_meta(responses, "spec_verify_ct") < sum_meta(responses, "completion_tokens") - 2
        assert server.json("/server_info")["internal_states"][0]["n_preemptions"] > 0
