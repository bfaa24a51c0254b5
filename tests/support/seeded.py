"""Small seeded checkpoints written by transformers, and comparisons with its logprobs."""

import shutil

import gguf
import pytest
from checkpoints import GGUF_KEYS, make_vocabulary_keys, write_gguf
from harness import DEMO, GALLOP, GALLOP_SIM

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)

VOCAB_SIZE = 777
GREEDY = {"temperature": 0, "ignore_eos": True}
DEVICES = {"cpu": (GALLOP, "cpu"), "simulator": (GALLOP_SIM, "cuda")}


def get_program_and_flags(device):
    program, name = DEVICES[device]
    if device == "simulator" and not program.exists():
        pytest.skip(f"{program} is not built")
    return program, ["--device", name, "--max-total-tokens", 1024, "--max-running-requests", 4]


def add_tokenizer(directory):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DEMO / "target" / name, directory)


def create_seeded_model(config, dtype=torch.bfloat16, auto=transformers.AutoModelForCausalLM):
    """Scales the weights so that each sublayer's output is as large as the residual."""
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for name, value in model.named_parameters():
        noise = torch.randn_like(value)
        if name.endswith("A_log"):
            value.data = noise - 2.5
        elif value.ndim == 1:
            value.data += 0.3 * noise
        else:
            value.data = noise * value.shape[-1] ** -0.5
    for value in model.parameters():
        value.data = value.data.to(dtype).float()
    return model


def save_model(model, directory, dtype=torch.bfloat16, **options):
    """Does not cast `model` itself, which would also round its RoPE frequencies."""
    tensors = {name: value.to(dtype) for name, value in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    model.save_pretrained(directory, state_dict=tensors, **options)
    add_tokenizer(directory)
    return directory


def make_prompt(n, seed=0):
    return torch.randint(700, (n,), generator=torch.Generator().manual_seed(seed)).tolist()


def compute_logprobs(model, ids, autocast=False):
    """Returns the logprob of each token after the first."""
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0]


def generate(server, ids, output_length, **fields):
    sampling = GREEDY | {"max_new_tokens": output_length} | fields.pop("sampling", {})
    body = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True}
    return server.json("/generate", body | fields)


def measure_logprob_errors(server, model, prompt_length=70, output_length=12):
    """Returns the per-token errors of gallop and of BF16 transformers against float32."""
    ids = make_prompt(prompt_length)
    reply = generate(server, ids, output_length, logprob_start_len=0)
    meta = reply["meta_info"]
    scored = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    ids += reply["output_ids"]
    expected = compute_logprobs(model, ids)
    actual = torch.tensor([entry[0] for entry in scored])
    return (actual - expected).abs(), (compute_logprobs(model, ids, autocast=True) - expected).abs()


def assert_logprobs_match(server, model, **sizes):
    """Error quantiles may be 1.5 times those of transformers' BF16 matmuls. Rounding
    can change a token's experts, so the maximum error is not checked for MoE models."""
    gallop_errors, bf16_errors = measure_logprob_errors(server, model, **sizes)
    assert bf16_errors.median() < 0.03, "the BF16 error is too large to serve as a tolerance"
    for quantile in (0.5, 0.8):
        assert gallop_errors.quantile(quantile) <= 1.5 * bf16_errors.quantile(quantile)
    assert gallop_errors[-12:].median() <= 3 * bf16_errors.median()
    if not any("experts" in name for name, _ in model.named_parameters()):
        assert gallop_errors.max() <= 2 * bf16_errors.max()


GGUF_FAMILY_KEYS = {
    ".expert_count": "num_experts",
    ".expert_used_count": "num_experts_per_tok",
    ".expert_feed_forward_length": "moe_intermediate_size",
    ".expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    ".ssm.conv_kernel": "linear_conv_kernel_dim",
    ".ssm.state_size": "linear_key_head_dim",
    ".ssm.group_count": "linear_num_key_heads",
    ".ssm.time_step_rank": "linear_num_value_heads",
}


def convert_hybrid_tensor(name, value, config):
    """Transforms a Qwen3.5 tensor's values as llama.cpp's converter does."""
    key_head_count, value_head_count = config.linear_num_key_heads, config.linear_num_value_heads

    def tile_value_heads(part, axis):
        grouped = part.unflatten(axis, (key_head_count, value_head_count // key_head_count, -1))
        return grouped.transpose(axis, axis + 1).flatten(axis, axis + 2)

    if "linear_attn" not in name:
        return value + 1 if name.endswith("norm.weight") else value
    if "in_proj_qkv" in name or "conv1d" in name:
        qk_row_count = 2 * key_head_count * config.linear_key_head_dim
        return torch.cat(
            [value[:qk_row_count], tile_value_heads(value[qk_row_count:], 0)]
        ).squeeze()
    if name.endswith("norm.weight"):
        return value
    return tile_value_heads(-value.exp() if "A_log" in name else value, int("out_proj" in name))


def save_gguf(model, path, architecture, extra_keys=None, extra_tensors=None):
    """Writes float32 with the gguf package's names. A hybrid's full_attention_interval is 2."""
    config, tensors = model.config, dict(extra_tensors or {})
    is_hybrid = architecture.startswith("qwen35")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, value in model.named_parameters():
        value = (convert_hybrid_tensor(name, value, config) if is_hybrid else value).detach()
        parts = {
            name.replace("dt_bias", "dt_proj.bias").replace(
                "experts.down_proj", "experts.down_proj.weight"
            ): value
        }
        if "gate_up_proj" in name:
            halves = zip(("gate_proj.weight", "up_proj.weight"), value.chunk(2, 1), strict=True)
            parts = {name.replace("gate_up_proj", part): half for part, half in halves}
        for part, array in parts.items():
            tensors[names.get_name(part, [".weight", ".bias"])] = array.contiguous().numpy()
    keys = {
        key: getattr(config, name, None) for key, name in (GGUF_KEYS | GGUF_FAMILY_KEYS).items()
    }
    rope = config.rope_parameters
    keys[".rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] == "yarn":
        keys[".rope.scaling.type"], keys[".rope.scaling.factor"] = "yarn", rope["factor"]
        keys[".rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if is_hybrid:
        keys[".full_attention_interval"] = 2
        keys[".rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
        keys[".ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    keys |= make_vocabulary_keys({"vocab_size": VOCAB_SIZE, "eos_token_id": 722}) | (
        extra_keys or {}
    )
    return write_gguf(path, architecture, {k: v for k, v in keys.items() if v is not None}, tensors)
