"""A family with its own layer function, added by post_norm_family.c alone, matches PyTorch."""

import json

import pytest
from harness import get_tool_path, serve
from seeded import (
    VOCAB_SIZE,
    assert_logprobs_match,
    create_seeded_model,
    save_model,
    torch,
    transformers,
)

PROGRAMS = {"cpu": get_tool_path("gallop-post-norm"), "cuda": get_tool_path("gallop-post-norm-sim")}


def create_reference_model():
    config = transformers.Qwen3Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=160,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=512,
    )
    model = create_seeded_model(config)
    for layer in model.model.layers:
        for name in ("attention_output_norm", "mlp_output_norm"):
            norm = torch.nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
            norm.weight.data = (1 + 0.3 * torch.randn(config.hidden_size)).bfloat16().float()
            layer.add_module(name, norm)
        layer.self_attn.register_forward_hook(
            lambda _module, _inputs, output, norm=layer.attention_output_norm: (
                norm(output[0].float()),
                output[1],
            )
        )
        layer.mlp.register_forward_hook(
            lambda _module, _inputs, output, norm=layer.mlp_output_norm: norm(output.float())
        )
    return model


@pytest.mark.parametrize("device", PROGRAMS)
def test_logprobs_match_pytorch(device, tmp_path):
    if device == "cuda" and not PROGRAMS[device].exists():
        pytest.skip("the CUDA simulator is not built")
    model = create_reference_model()
    config_path = save_model(model, tmp_path) / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"architectures": ["PostNormQwen3ForCausalLM"]}))
    options = ["--device", device, "--max-total-tokens=1024", "--max-running-requests=4"]
    with serve(tmp_path, *options, program=PROGRAMS[device]) as server:
        assert_logprobs_match(server, model)
