"""Quantization of weights at load time."""

import gguf
import numpy as np
import pytest
from checkpoints import decode_fp8, encode_fp8, read_tensor, write_gguf, write_model_directory

RNG = np.random.default_rng(0)
SAMPLES = {
    "normal": RNG.standard_normal((64, 512)) * 0.02,
    "heavy tails": RNG.standard_t(3, (64, 512)) * 0.02,
    "positive": RNG.uniform(0.5, 1, (64, 512)),
}


def quantize_on_load(directory, weights, as_type, columns=None):
    write_model_directory(directory, {}, {"m": weights.astype(np.float32)})
    return read_tensor(directory, "m", weights.shape, columns, as_type)


def compute_rms_error(values, weights):
    return np.sqrt(np.mean((values - weights) ** 2))


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantization_error_is_at_most_the_gguf_packages(tmp_path, kind, sample):
    weights = SAMPLES[sample].astype(np.float32)
    ggml_type = gguf.GGMLQuantizationType[kind]
    limit = compute_rms_error(
        gguf.dequantize(gguf.quantize(weights, ggml_type), ggml_type), weights
    )
    read_kind, values = quantize_on_load(tmp_path, weights, kind)
    assert read_kind == kind and compute_rms_error(values, weights) <= limit * (
        1.005 if kind == "Q8_0" else 1
    )


def test_fp8_rounds_to_nearest(tmp_path):
    weights = (RNG.standard_normal((16, 160)) * 10 ** RNG.uniform(-6, 0, (16, 160))).astype(
        np.float32
    )
    weights[:, [0, 128]] = 7  # so each scale is 1 / 64
    expected = decode_fp8(encode_fp8(weights * 64)) / 64
    assert np.array_equal(quantize_on_load(tmp_path, weights, "FP8")[1], expected)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "FP8"])
def test_zeros_are_preserved_and_nan_propagates(tmp_path, kind):
    weights = np.zeros((4, 256))
    weights[1] = 1e-40
    weights[2, 5], weights[3, 77] = np.nan, np.inf
    values = quantize_on_load(tmp_path, weights, kind)[1]
    assert np.abs(values[:2]).max() <= 1e-39 and np.isnan(values[[2, 3], [5, 77]]).all()


@pytest.mark.parametrize(
    "column_count, columns, expected",
    [(576, None, "Q4_0"), (48, None, "F32"), (512, (128, 128), "Q4_0"), (512, (32, 256), "Q4_0")],
)
def test_any_column_count_gets_a_compatible_type(tmp_path, column_count, columns, expected):
    weights = RNG.standard_normal((8, column_count))
    first, n = columns or (0, column_count)
    kind, values = quantize_on_load(tmp_path, weights, "Q4_0", columns)
    assert kind == expected and compute_rms_error(values, weights[:, first : first + n]) < 0.1


def test_requantization_never_widens_the_type(tmp_path):
    weights = SAMPLES["normal"].astype(np.float32)
    for stored, requested, expected in ("Q8_0", "Q4_0", "Q4_0"), ("Q5_0", "Q8_0", "Q5_0"):
        blocks = gguf.quantize(weights, gguf.GGMLQuantizationType[stored])
        path = write_gguf(tmp_path / "m.gguf", "dflash", {}, {"fc.weight": (blocks, stored)})
        kind, values = read_tensor(path, "fc.weight", weights.shape, as_type=requested)
        assert kind == expected and compute_rms_error(values, weights) < 0.1 * weights.std()
