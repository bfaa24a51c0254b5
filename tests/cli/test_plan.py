"""`gallop plan`: sizes match the config, and the suggested options fit."""

import json
import shlex
import shutil
import subprocess

import pytest
from harness import DEMO, GALLOP, ROOT, run_failing_command, serve

SHAPES = ROOT / "tests" / "engine" / "shapes"
QWEN_8B = [SHAPES / "qwen3-8b.json"]
QWEN_8B_PAIR = [*QWEN_8B, "--draft", SHAPES / "qwen3-8b-draft.json"]
QWEN_32B = [SHAPES / "qwen3-32b.json"]
GIB = 2**30
SIZE_KEYS = ["weights_bytes", "draft_bytes", "kv_bytes", "overhead_bytes"]


def run_plan(*args):
    command = [GALLOP, "plan", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def get_plan(*args):
    return json.loads(run_plan(*args, "--json"))


def parse_command(command, **options):
    """The arguments that a real shell would pass to `gallop serve`."""
    script = f'gallop() {{ printf "%s\\0" "$@"; }}; {command}'
    words = subprocess.check_output(["sh", "-c", script], text=True, **options).split("\0")
    assert words[0] == "serve"
    return words[1:-1]


def sum_stages(result, key):
    return sum(stage[key] for stage in result["stages"])


@pytest.mark.parametrize("stage_count", [1, 2, 5, 36])
def test_sizes_match_the_model_config(stage_count):
    result = get_plan(
        *QWEN_8B, "--device-memory=80GiB", "--max-total-tokens=8192", "--pp", stage_count
    )
    parameter_count = 8_190_735_360  # what transformers counts for Qwen3-8B
    assert result["fits"]
    assert sum_stages(result, "weights_bytes") == pytest.approx(2 * parameter_count, rel=1e-3)
    assert result["kv_bytes_per_token"] == 36 * 2 * 8 * 128 * 2
    assert result["max_total_tokens"] == 8192
    bounds = [stage["layers"] for stage in result["stages"]]
    assert [first for first, _ in bounds] + [36] == [0] + [end for _, end in bounds]
    for stage, (first, end) in zip(result["stages"], bounds, strict=True):
        assert stage["kv_bytes"] == (end - first) * 4096 * 8192 > 0
        assert stage["total_bytes"] == sum(stage[size_key] for size_key in SIZE_KEYS)


@pytest.mark.parametrize("stage_count", [1, 2, 4, 8])
def test_overhead_is_within_a_gibibyte(stage_count):
    result = get_plan(*QWEN_8B_PAIR, "--device-memory=80GiB", "--pp", stage_count)
    assert max(stage["overhead_bytes"] for stage in result["stages"]) <= GIB


@pytest.mark.parametrize(
    ("flags", "budget"),
    [
        ([], 72 * GIB),
        (["--mem-fraction=0.5"], 40 * GIB),
        (["--workers-per-gpu=3"], 24 * GIB),
        (["--mem-fraction=0.5", "--pp=3"], 40 * GIB),
    ],
)
def test_the_pool_fills_the_budget(flags, budget):
    result = get_plan(*QWEN_8B_PAIR, "--device-memory=80GiB", *flags)
    assert 0.999 * budget < max(stage["total_bytes"] for stage in result["stages"]) <= budget


def test_caps_override_the_fraction():
    flags = [*QWEN_8B, "--device-memory=80GiB", "--mem-fraction=0.1", "--pp=2"]
    result = get_plan(*flags, "--kv-cache-memory-bytes=9GiB")
    assert result["fits"] and result["max_total_tokens"] == 9 * GIB // 147456
    both = get_plan(*flags, "--kv-cache-memory-bytes=9GiB", "--max-total-tokens=1000")
    assert both["max_total_tokens"] == 1008 == both["max_seq_len"]


def test_the_last_stage_gets_fewer_layers_for_its_head_and_draft():
    stages = get_plan(*QWEN_8B_PAIR, "--device-memory=80GiB", "--pp=4")["stages"]
    counts = [end - first for first, end in (stage["layers"] for stage in stages)]
    assert counts[-1] < min(counts[:-1]) and max(counts) == 10


def test_partition_changes_when_the_fastest_does_not_fit():
    flags = [*QWEN_8B_PAIR, "--pp=2", "--max-total-tokens=200000"]
    unconstrained = get_plan(*flags, "--device-memory=80GiB")
    largest = max(stage["total_bytes"] for stage in unconstrained["stages"])
    constrained = get_plan(*flags, "--device-memory", largest - 2**20)
    assert (
        constrained["fits"]
        and constrained["stages"][0]["layers"] != unconstrained["stages"][0]["layers"]
    )


@pytest.mark.parametrize(
    ("flags", "suggestion"),
    [
        ([*QWEN_32B, "--device-memory=24GiB"], "--pp 4"),
        ([*QWEN_32B, "--device-memory=48GiB", "--device=cpu"], "--quantize q8"),
        ([*QWEN_32B, "--device-memory=24GiB", "--device=cpu", "--pp=4"], "--quantize q4"),
        ([*QWEN_8B, "--device-memory=24GiB", "--max-total-tokens=99999"], "--max-total-tokens"),
        ([*QWEN_8B, "--device-memory=20GiB", "--max-seq-len=40000"], "--max-seq-len"),
    ],
)
def test_plan_that_does_not_fit_suggests_options_that_fit(flags, suggestion):
    result = get_plan(*flags)
    assert not result["fits"] and suggestion in result["command"]
    assert (
        "GiB available" in result["shortfall"] and f"fit with {suggestion}" in result["shortfall"]
    )
    table = run_plan(*flags)
    assert result["shortfall"] in table and result["command"] in table
    assert get_plan(*parse_command(result["command"]), flags[1])["fits"]
    assert get_plan(*flags, *shlex.split(result["flags"]))["fits"]


@pytest.mark.parametrize(
    "arguments",
    [
        [*QWEN_32B, "--quantize", "q4"],
        [*QWEN_32B, "--quantization=q8", "--pp=3", "--kv-cache-dtype=int8", "--block-size=64"],
        [*QWEN_8B_PAIR, "--speculate=chain", "--max-num-seqs=4", "--mem-fraction=0.85"],
        [*QWEN_8B_PAIR, "--pp-layers=20,16", "--kv-cache-memory-bytes=3GiB", "--enforce-eager"],
        [*QWEN_8B, "--device=cpu", "--quantize=q4", "--workers-per-gpu=2", "--max-batch-tokens=99"],
    ],
)
def test_the_printed_command_alone_reproduces_the_plan(arguments):
    expected = get_plan(*arguments, "--device-memory=24GiB")
    table = run_plan(*arguments, "--device-memory=24GiB")
    label, command = table.splitlines()[-1].split(maxsplit=1)
    assert expected["fits"] and (label, command) == ("Command", expected["command"])
    actual = get_plan(*parse_command(command), "--device-memory=24GiB")
    assert actual["fits"] and actual["command"] == command
    for key in ["kv_bytes_per_token", "max_total_tokens", "max_seq_len", "max_running_requests"]:
        assert actual[key] == expected[key]
    for size_key in SIZE_KEYS:
        assert sum_stages(actual, size_key) == sum_stages(expected, size_key)


def test_the_printed_command_serves_paths_that_need_quoting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, draft = '-my model\'s "$HOME"; *', "draft `x`"
    shutil.copytree(DEMO / "target", model)
    shutil.copytree(DEMO / "dflash", draft)
    planned = get_plan(
        f"--model={model}", "--draft", draft, "--quantize=q8", "--device=cpu", "--pp=2"
    )
    with serve(*parse_command(planned["command"])) as server:
        info = server.json("/server_info")
    assert info["model_path"] == model and info["has_draft"]
    for planned_stage, served_stage in zip(planned["stages"], info["stages"], strict=True):
        assert [planned_stage[size_key] for size_key in SIZE_KEYS] == [
            served_stage[size_key] for size_key in SIZE_KEYS
        ]


def test_there_is_no_command_if_nothing_fits():
    arguments = [*QWEN_32B, "--device-memory=1GiB", "--device=cpu"]
    assert get_plan(*arguments)["command"] is None and "gallop serve" not in run_plan(*arguments)


@pytest.mark.parametrize(
    "size", ["--device-memory=24", "--device-memory=24576", "--kv-cache-memory-bytes=8"]
)
def test_a_small_size_needs_a_unit(size):
    assert "needs a unit" in run_failing_command("plan", *QWEN_8B, size, status=2)


def test_a_list_of_stage_counts_gives_one_table():
    arguments = [*QWEN_32B, "--device-memory=48GiB"]
    expected = [get_plan(*arguments, "--pp", count) for count in (1, 2, 4)]
    assert get_plan(*arguments, "--pp=1,2,4") == expected
    text = run_plan(*arguments, "--pp=1,2,4")
    header, *rows = (line.split() for line in text.split("\n\n")[1].splitlines())
    assert header[0] == "pp" and [row[-1] for row in rows] == ["no", "yes", "yes"]
    for row, result in zip(rows, expected, strict=True):
        largest_bytes = max(stage["total_bytes"] for stage in result["stages"])
        assert (int(row[0]), row[5]) == (len(result["stages"]), f"{largest_bytes / GIB:.2f}")
        assert int(row[7]) == result["max_total_tokens"]
        assert result["command" if result["fits"] else "shortfall"] in text


def test_the_largest_context_fits_and_no_larger_does():
    flags = [*QWEN_8B, "--device-memory=20GiB"]
    largest = get_plan(*flags)["largest_context"]
    assert get_plan(*flags, "--max-seq-len", largest)["fits"]
    assert not get_plan(*flags, "--max-seq-len", largest + 256)["fits"]


def test_serve_starts_with_the_plan_that_was_printed(tmp_path):
    configs = []
    for name in ("target", "dflash"):
        configs.append(shutil.copy(DEMO / name / "config.json", tmp_path / f"{name}.json"))
    planned = get_plan(configs[0], "--draft", configs[1], "--device=cpu", "--pp=3")
    with serve("--device=cpu", *planned["flags"].split()) as server:
        info = server.json("/server_info")
    assert info["max_total_tokens"] == planned["max_total_tokens"]
    for planned_stage, served_stage in zip(planned["stages"], info["stages"], strict=True):
        assert [planned_stage[size_key] for size_key in SIZE_KEYS] == [
            served_stage[size_key] for size_key in SIZE_KEYS
        ]


def test_model_too_large_for_the_host_is_rejected_with_its_sizes(tmp_path):
    config = json.loads(QWEN_32B[0].read_text()) | {"intermediate_size": 2**18}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--random-weights", "--device=cpu", "--pp=2", "--mem-fraction=0.01"]
    assert "does not fit: weights 494." in run_failing_command(
        "serve", tmp_path, "--port=0", *flags
    )
