"""Starting gallop from names on the mock hub: revisions, and checks that precede the weights."""

import contextlib
import json
import subprocess

import pytest
from checkpoints import DEMO_CONFIG, read_safetensors, write_demo_gguf
from harness import DEMO, GALLOP, load_golden_cases, serve
from mock_hub import MockHub

TARGET, DRAFT = "owner/target", "owner/draft"
MIB = 1 << 20
GPTQ_DESC_ACT = {"quant_method": "gptq", "group_size": 32, "desc_act": True}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def change_keys(files, name, keys):
    return files | {name: json.dumps(json.loads(files[name]) | keys).encode()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with contextlib.closing(MockHub(tmp_path / "home")) as mock:
        mock.publish(TARGET, read_files(DEMO / "target"))
        mock.publish(DRAFT, read_files(DEMO / "dflash"))
        temporary_directory = tmp_path / "tmp"
        temporary_directory.mkdir()
        for name, value in (
            mock.get_client_variables() | {"TMPDIR": str(temporary_directory)}
        ).items():
            monkeypatch.setenv(name, value)
        yield mock
        assert not list(temporary_directory.glob("gallop-*"))


def run_gallop(*args):
    return subprocess.run([GALLOP, *args], capture_output=True, text=True, timeout=60)


def get_serve_error(*args):
    result = run_gallop("serve", "--port=0", *args)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def generate_ids(server):
    case = load_golden_cases()[0]
    sampling = {"temperature": 0, "max_new_tokens": case["max_new_tokens"]}
    body = {"text": case["prompt"], "sampling_params": sampling}
    return server.json("/generate", body)["output_ids"]


def build_gguf_files(directory, architecture="qwen3", extra_tensors=(), **options):
    """The demo target, with a header of over 1 MiB."""
    directory.mkdir()
    tensors = read_safetensors(DEMO / "target" / "model.safetensors")
    tensors |= dict.fromkeys(extra_tensors, tensors["model.norm.weight"])
    keys = {"general.description": "x" * MIB}
    write_demo_gguf(
        directory / "m-F32.gguf", architecture, DEMO_CONFIG, tensors, "F32", keys, **options
    )
    return read_files(directory)


@pytest.mark.parametrize(
    "model, name, keys, message",
    [
        (TARGET, "config.json", {"architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        (TARGET, "config.json", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (TARGET, "config.json", {"quantization_config": GPTQ_DESC_ACT}, "desc_act is true"),
        (TARGET, "tokenizer.json", {"model": {"type": "Unigram"}}, "tokenizer.json"),
        (DRAFT, "config.json", {"hidden_act": "gelu"}, "gelu"),
        (DRAFT, "config.json", {"hidden_size": 4096}, "4096"),
    ],
)
def test_a_config_is_rejected_before_any_weight_is_downloaded(hub, model, name, keys, message):
    hub.publish(model, change_keys(hub.files[model], name, keys))
    line = get_serve_error(TARGET, "--draft", DRAFT)
    assert message in line and model.replace("/", "--") in line
    assert hub.list_downloads() == []


def test_a_local_draft_is_checked_before_its_target_is_downloaded(hub):
    hub.publish(TARGET, change_keys(hub.files[TARGET], "config.json", {"hidden_size": 4096}))
    assert "4096" in get_serve_error(TARGET, "--draft", DEMO / "dflash")
    assert hub.list_downloads() == []


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize(
    "options, message",
    [
        ({"architecture": "gemma3"}, "the architecture is gemma3"),
        ({"extra_tensors": ["blk.0.attn_sinks.weight"]}, "unknown tensor blk.0.attn_sinks.weight"),
    ],
)
def test_a_gguf_file_is_rejected_from_its_header(hub, tmp_path, options, message, supports_ranges):
    hub.supports_ranges = supports_ranges
    hub.publish(TARGET, build_gguf_files(tmp_path / "gguf", **options))
    assert f"error: {TARGET}/m-F32.gguf: {message}" in get_serve_error(TARGET)
    ranges = [f"bytes=0-{MIB - 1}", f"bytes={MIB}-{2 * MIB - 1}"]
    assert hub.list_downloads() == [("m-F32.gguf", item) for item in ranges]
    assert not hub.home.exists()


def test_a_split_gguf_model_is_planned_from_its_headers_and_then_served(hub, tmp_path):
    files = build_gguf_files(tmp_path / "gguf", split_max_tensors=20)
    hub.publish(TARGET, files)
    options = "--device-memory=8GiB", "--json"
    remote = json.loads(run_gallop("plan", TARGET, *options).stdout)
    local = json.loads(run_gallop("plan", tmp_path / "gguf" / min(files), *options).stdout)
    assert len(files) > 1 and remote["stages"] == local["stages"]
    assert all(byte_range for _, byte_range in hub.list_downloads())
    with serve(TARGET, "--draft", DRAFT, "--device=cpu", "--threads=1") as server:
        assert generate_ids(server) == load_golden_cases()[0]["output_ids"]


@pytest.mark.parametrize("option", ["--draft-revision", "--speculative-draft-model-revision"])
def test_the_model_and_the_draft_each_have_a_revision(hub, option):
    for model, revision in (TARGET, "v1"), (DRAFT, "v2"):
        hub.publish(model, hub.files[model], revision)
        hub.publish(model, {"config.json": b"{}"})
    arguments = TARGET, "--revision=v1", "--draft", DRAFT, option, "v2"
    with serve(*arguments, "--device=cpu", "--threads=1") as server:
        assert generate_ids(server) == load_golden_cases()[0]["output_ids"]


def test_a_draft_with_a_mask_embedding_is_rejected_before_its_weights_are_downloaded(hub):
    hub.publish(DRAFT, hub.files[DRAFT] | {"mask_embedding.pt": b"x"})
    assert "mask_embedding.pt" in get_serve_error(TARGET, "--draft", DRAFT)
    assert hub.list_downloads() == []
