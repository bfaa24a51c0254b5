"""compressed-tensors and ModelOpt checkpoints, written and decoded by compressed-tensors."""

import json
import zlib

import numpy as np
import pytest
from checkpoints import get_tool_error, get_tool_output, plan_weights_bytes, read_tensor
from harness import serve
from seeded import (
    DEVICES,
    VOCAB_SIZE,
    create_seeded_model,
    get_program_and_flags,
    measure_logprob_errors,
    save_model,
    torch,
    transformers,
)

pytest.importorskip("compressed_tensors")
import safetensors.torch  # noqa: E402
from compressed_tensors.compressors import BaseCompressor  # noqa: E402
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8  # noqa: E402
from compressed_tensors.quantization import (  # noqa: E402
    QuantizationArgs,
    QuantizationScheme,
    dequantize,
)
from compressed_tensors.quantization.utils import calculate_qparams  # noqa: E402

FP4 = {"num_bits": 4, "type": "float"}
BLOCK = {"strategy": "block", "block_structure": [128, 128]}
# name: (format, weight arguments, gallop's type)
SCHEMES = {
    "w4": ("pack", {"num_bits": 4, "group_size": 128}, "INT4"),
    "w4-g32": ("pack", {"num_bits": 4, "group_size": 32}, "INT4"),
    "w4-asymmetric": ("pack", {"num_bits": 4, "group_size": 32, "symmetric": False}, "INT4"),
    "w4-channel": ("pack", {"num_bits": 4, "strategy": "channel", "symmetric": False}, "INT4"),
    "w8": ("pack", {"strategy": "channel"}, "INT8"),
    "w8-asymmetric": ("pack", {"group_size": 32, "symmetric": False}, "INT8"),
    "int8": ("int", {"strategy": "channel"}, "INT8"),
    "int8-asymmetric": ("int", {"strategy": "tensor", "symmetric": False}, "INT8"),
    "fp8": ("float", {"type": "float", "strategy": "tensor"}, "FP8"),
    "fp8-channel": ("float", {"type": "float", "strategy": "channel"}, "FP8"),
    "fp8-block": ("float", {"type": "float"} | BLOCK, "FP8"),
    "nvfp4": ("nvfp4-pack", FP4 | {"strategy": "tensor_group", "group_size": 16}, "NVFP4_PLANAR"),
    "mxfp4": ("mxfp4-pack", FP4 | {"group_size": 32, "scale_dtype": "torch.uint8"}, "MXFP4_PLANAR"),
}
SHAPE = (136, 384)
# NVFP4's global scale is applied in another order than the reference's: two roundings on each side.
NVFP4_TOLERANCE = 2**-22


def make_weights():
    """Rows span 2^-22 to 2^4, so that float16 could not hold their scales."""
    rng = np.random.default_rng(0)
    row_scales = 2 ** np.linspace(-22, 4, SHAPE[0])[:, None]
    return torch.tensor((rng.standard_normal(SHAPE) + 0.3) * row_scales, dtype=torch.float32)


def find_group_extremes(weights, args):
    if args.strategy == "tensor":
        return weights.min().reshape(1), weights.max().reshape(1)
    group_shape = args.block_structure or (1, args.group_size or weights.shape[1])
    return [
        sign * torch.max_pool2d(sign * weights[None], group_shape, ceil_mode=True)[0]
        for sign in (-1, 1)
    ]


def make_group(scheme_name, targets):
    prefix, arguments, _ = SCHEMES[scheme_name]
    weights = QuantizationArgs(**arguments)
    return QuantizationScheme(targets=targets, weights=weights, format=f"{prefix}-quantized")


def compress(weights, scheme_name, scale_dtype=torch.bfloat16, global_scale=37.3):
    """Returns a module's tensors, and their float32 values."""
    group = make_group(scheme_name, ["Linear"])
    args, compressor = group.weights, BaseCompressor.get_value_from_registry(group.format)
    extra = {"weight_global_scale": torch.tensor([global_scale])} if scheme_name == "nvfp4" else {}
    scale, zero_point = calculate_qparams(
        *find_group_extremes(weights, args), args, *extra.values()
    )
    if "fp4" not in scheme_name:
        scale = scale.clamp(min=torch.finfo(scale_dtype).tiny).to(scale_dtype).float()
    state = {"weight": weights, "weight_scale": scale, "weight_zero_point": zero_point} | extra
    tensors = compressor.compress(state, group)
    if scheme_name == "nvfp4":  # Its decompress rounds to BF16.
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weights.shape, torch.float32)
        scale = tensors["weight_scale"].float()
        return tensors, dequantize(
            codes, scale, args=args, global_scale=extra["weight_global_scale"]
        )
    values = compressor.decompress(tensors, group)["weight"].float()
    if scheme_name != "mxfp4":
        tensors["weight_scale"] = scale.to(scale_dtype)
    return tensors, values


def make_config(groups, ignore=()):
    """`groups` maps a scheme's name to its targets."""
    dumps = {name: make_group(name, x).model_dump(mode="json") for name, x in groups.items()}
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return {"quantization_config": config | {"config_groups": dumps, "ignore": list(ignore)}}


def write_checkpoint(directory, config, tensors, prefix=""):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {prefix + name: x.contiguous().clone() for name, x in tensors.items()}
    safetensors.torch.save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def assert_reads(directory, expected_type, expected):
    tolerance = NVFP4_TOLERANCE if expected_type == "NVFP4_PLANAR" else 0
    assert expected.count_nonzero() > expected.numel() / 10
    for columns, part in (None, expected.numpy()), ((128, 160, 3), expected.numpy()[::-3, 128:288]):
        type_name, values = read_tensor(directory, "m.weight", SHAPE, columns)
        assert type_name == expected_type
        np.testing.assert_allclose(values, part, tolerance)
    get_tool_output("weights", directory, "m.weight:136:384", "check-unused")


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scheme_name", SCHEMES)
def test_every_scheme_decodes_exactly(tmp_path, scheme_name, scale_dtype):
    tensors, expected = compress(make_weights(), scheme_name, scale_dtype)
    write_checkpoint(tmp_path, make_config({scheme_name: ["Linear"]}), tensors, "m.")
    assert_reads(tmp_path, SCHEMES[scheme_name][2], expected)


def test_negative_nvfp4_scales_negate_their_groups(tmp_path):
    tensors, expected = compress(make_weights(), "nvfp4")
    tensors["weight_scale"].view(torch.uint8)[:, 9] ^= 0x80
    expected[:, 144:160] *= -1
    write_checkpoint(tmp_path, make_config({"nvfp4": ["Linear"]}), tensors, "m.")
    assert_reads(tmp_path, "NVFP4_PLANAR", expected)


def test_the_fp8_method_without_blocks_has_a_scale_per_tensor(tmp_path):
    tensors, expected = compress(make_weights(), "fp8")
    write_checkpoint(tmp_path, {"quantization_config": {"quant_method": "fp8"}}, tensors, "m.")
    assert_reads(tmp_path, "FP8", expected)


def test_tensors_identify_their_scheme_when_no_target_matches(tmp_path):
    tensors, expected = compress(make_weights(), "w4-g32")
    config = make_config(dict.fromkeys(["fp8", "nvfp4", "w8", "w4", "w4-g32"], ["other"]))
    write_checkpoint(tmp_path, config, tensors, "m.")
    assert_reads(tmp_path, "INT4", expected)


@pytest.mark.parametrize("config_file", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "algorithm, scheme_name, scale_shape",
    [
        ("NVFP4", "nvfp4", (136, 24)),
        ("FP8", "fp8", ()),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8-channel", (136,)),
        ("FP8_PB_WO", "fp8-block", (2, 1, 3, 1)),
    ],
)
def test_modelopt_decodes_exactly(
    tmp_path, algorithm, scheme_name, scale_shape, is_mixed, config_file
):
    tensors, expected = compress(make_weights(), scheme_name, torch.float32, global_scale=32.0)
    tensors["weight_scale"] = tensors["weight_scale"].reshape(scale_shape)
    tensors |= {"input_scale": torch.tensor(0.1), "k_scale": torch.tensor(0.1)}
    if scheme_name == "nvfp4":
        tensors["weight"] = tensors.pop("weight_packed")
        tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
    settings = {"quant_algo": algorithm}
    if is_mixed:
        layers = {"other": {"quant_algo": "W4A16_NVFP4"}, "m": settings}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = {"quantization_config": settings | {"quant_method": "modelopt"}}
    write_checkpoint(tmp_path, config if config_file == "config.json" else {}, tensors, "m.")
    if config_file != "config.json":
        (tmp_path / config_file).write_text(json.dumps({"quantization": settings}))
    assert_reads(tmp_path, SCHEMES[scheme_name][2], expected)


@pytest.mark.parametrize(
    "scheme_name, changes, message",
    [
        ("w4-asymmetric", {"weight_zero_point": None}, "has no weight_zero_point"),
        ("w4", {"weight_zero_point": torch.ones(136, 3)}, "unknown tensor m.weight_zero_point"),
        ("w4", {"weight_g_idx": torch.arange(384).int() % 3}, "reorders columns"),
        ("w4", {"weight_scale": torch.ones(3, 136)}, "m.weight_scale is [3, 136]"),
        ("nvfp4", {"weight_global_scale": None}, "has no weight_global_scale"),
        ("nvfp4", {"weight_global_scale": torch.zeros(1)}, "weight_global_scale is 0"),
        ("nvfp4", {"pre_quant_scale": torch.ones(384)}, "unknown tensor m.pre_quant_scale"),
        ("mxfp4", {"weight_scale": torch.ones(136, 12)}, "is of type F32, not U8"),
    ],
)
def test_inconsistent_tensors_are_named(tmp_path, scheme_name, changes, message):
    tensors = compress(make_weights(), scheme_name)[0] | changes
    tensors = {name: x for name, x in tensors.items() if x is not None}
    write_checkpoint(tmp_path, make_config({scheme_name: ["Linear"]}), tensors, "m.")
    assert message in get_tool_error("weights", tmp_path, "m.weight:136:384", "check-unused")


DENSE = {"vocab_size": VOCAB_SIZE, "hidden_size": 96, "num_hidden_layers": 2, "head_dim": 64}
DENSE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
HYBRID_MOE = DENSE | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
HYBRID_MOE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 4}
HYBRID_MOE |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID_MOE |= {"shared_expert_intermediate_size": 64}
MODELS = {"qwen3": DENSE | {"intermediate_size": 160}, "qwen3_5_moe_text": HYBRID_MOE}
# Modules by the end of their names. Each NVFP4 matrix has its own global scale.
MIXED_MODULES = {
    "nvfp4": ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"],
    "w4-asymmetric": ["down_proj"],
    "fp8-channel": ["in_proj_qkv"],
    "w8-asymmetric": ["o_proj", "in_proj_z"],
    "mxfp4": ["out_proj"],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", MODELS)
def test_mixed_precision_models_match_their_own_values(tmp_path, model_type, device):
    """Only activations differ from transformers', and may be int8: four times as coarse as BF16."""
    model_config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
    reference, quantized = (
        save_model(create_seeded_model(model_config, torch.bfloat16), tmp_path / x)
        for x in ("exact", "coded")
    )
    config = json.loads((reference / "config.json").read_text())
    values, stored = safetensors.torch.load_file(reference / "model.safetensors"), {}
    schemes = {x: name for name, modules in MIXED_MODULES.items() for x in modules}
    for name, weights in values.items():
        module = name.removesuffix(".weight")
        if not (scheme_name := schemes.get(module.split(".")[-1])):
            stored[name] = weights
            continue
        global_scale = (50.0 + zlib.crc32(name.encode()) % 2000) / float(weights.abs().max())
        tensors, values[name] = compress(weights.float(), scheme_name, global_scale=global_scale)
        stored |= {f"{module}.{key}": x for key, x in tensors.items()}
    groups = {
        name: [rf"re:(.*\.)?{x}$" for x in modules] for name, modules in MIXED_MODULES.items()
    }
    write_checkpoint(quantized, config | make_config(groups) | {"dtype": "bfloat16"}, stored)
    write_checkpoint(reference, config, {name: x.clone() for name, x in values.items()})
    model = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    program, flags = get_program_and_flags(device)
    with serve(quantized, *flags, program=program) as server:
        gallop_errors, bf16_errors = measure_logprob_errors(server, model)
        loaded_bytes = server.json("/server_info")["stages"][0]["weights_bytes"]
    assert gallop_errors.median() <= 4 * bf16_errors.median()
    if device == "cpu":
        (quantized / "model.safetensors").unlink()
        assert plan_weights_bytes(quantized, "--device=cpu") == loaded_bytes
