"""The command line: aliases, help, exit statuses and shutdown."""

import json
import signal
import subprocess
import urllib.request

import pytest
from harness import DEMO, GALLOP, run_failing_command, serve


def test_help_goes_to_stdout_and_lists_aliases():
    result = subprocess.run([GALLOP, "serve", "--help"], capture_output=True, text=True, check=True)
    assert "--max-seq-len" in result.stdout
    assert "--max-model-len" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--bogus"], "unknown option --bogus"),
        (["--port"], "--port needs a value"),
        (["--port", "--no-auth"], "--port needs a value"),
        (["--port=80x"], "must be an integer"),
        (["--threads", "0"], "from 1"),
        (["--speculate", "fast"], "auto|chain|tree|off"),
        (["--mem-fraction", "nan"], "must be a number"),
        (["--kv-cache-memory-bytes", "4 lots"], "80GiB"),
        (["--no-auth=yes"], "takes no value"),
        (["one", "two"], "unexpected argument two"),
        (["--tp-size", "2"], "--pp"),
        (["--dtype", "float16"], "--dtype float16"),
    ],
)
def test_usage_error_exits_with_status_2(args, cause):
    assert cause in run_failing_command("serve", *args, status=2)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([DEMO / "target", "--speculate=chain"], "--draft"),
        (["--page-size=48"], "16, 32, 64"),
        (["--max-seq-len=5000"], "4096"),
        (["--max-seq-len=1000", "--max-total-tokens=512"], "512 tokens"),
        (["./no/such/directory"], "./no/such/directory"),
    ],
)
def test_unsatisfiable_options_are_rejected(args, cause):
    assert cause in run_failing_command("serve", "--port=0", *args)


def test_sglang_and_vllm_options_are_accepted():
    line = """--speculative-algorithm DFLASH --trust-remote-code --attention-backend fa3
        --cuda-graph-bs 1 2 4 --tp-size 1 --dtype bfloat16 --context-length 256
        --max_num_seqs=3 --block-size 32 --kv-cache-memory-bytes 3M --disable-radix-cache"""
    pair = ["--model-path", DEMO / "target", "--speculative-draft-model-path", DEMO / "dflash"]
    with serve(*pair, *line.split()) as server:
        info = server.json("/server_info")
        response = server.json(
            "/generate", {"text": "1, 2, 3", "sampling_params": {"ignore_eos": True}}
        )
        ignored = [line for line in server.read_log().splitlines() if "--attention-backend" in line]
    assert (info["max_seq_len"], info["max_running"], info["page_tokens"]) == (256, 3, 32)
    assert info["max_total_tokens"] == (3 << 20) // info["kv_bytes_per_token"] // 32 * 32
    assert response["meta_info"]["spec_verify_ct"] > 0
    assert len(ignored) == 1
    assert "--trust-remote-code" in ignored[0]


@pytest.mark.parametrize("model", [[DEMO / "target"], ["--model-path", DEMO / "target"]])
def test_a_model_without_a_command_is_served(model):
    with serve("--pp=2", "--device=cpu", command=model) as server:
        assert server.json("/server_info")["n_stages"] == 2


def test_mistyped_command_is_not_treated_as_a_model():
    result = subprocess.run([GALLOP, "sevre"], capture_output=True, text=True)
    assert result.returncode == 2 and "unknown command sevre" in result.stderr


def test_port_in_use_is_reported():
    with serve() as server:
        port = server.url.rsplit(":", 1)[1]
        assert port in run_failing_command("serve", "--port", port)


def test_sigterm_drains_running_requests():
    body = {"prompt": "1, 2, 3", "max_tokens": 3000, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with serve("--speculate=off") as server:
        request = urllib.request.Request(
            server.url + "/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as stream:
            stream.readline()
            server.process.send_signal(signal.SIGTERM)
            events = stream.read().split(b"data: ")
        assert json.loads(events[-2])["usage"]["completion_tokens"] == 3000
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("dtype", ["fp8", "fp8_e4m3", "int8", "q8_0", "auto"])
def test_int8_fallback_for_fp8_kv_cache_is_logged(dtype):
    with serve("--kv-cache-dtype", dtype, "--device=cpu", "--threads=1") as server:
        assert ("no FP8 KV cache, and uses int8" in server.read_log()) == dtype.startswith("fp8")
