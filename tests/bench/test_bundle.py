"""The GPU bundle, rehearsed on the CPU with no tool but env and Python."""

import json
import shutil
import subprocess
import sys
from subprocess import check_output

import pytest
from harness import BUILD, DEMO, GALLOP, ROOT

CONFIGS = ROOT / "bench" / "configs"
# -S hides the installed packages.
BARE_PYTHON = [sys.executable, "-S"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    if not shutil.which("patchelf"):
        pytest.skip("needs patchelf")
    path = tmp_path_factory.mktemp("bundle") / "bundle.tar.gz"
    check_output([ROOT / "bench" / "scripts" / "bundle", "--build", BUILD, path])
    return path


@pytest.fixture
def bundle(archive, tmp_path):
    host = tmp_path / "a host"
    (host / "tools").mkdir(parents=True)
    (host / "tools" / "env").symlink_to(shutil.which("env"))
    check_output(["tar", "xf", archive, "-C", host])
    return host / "gallop-bundle"


def run_report(bundle, *args, python=BARE_PYTHON):
    host = bundle.parent
    command = [*python, bundle / "gpu-report", "--device", "cpu", "--out", "out", *args]
    environment = {"PATH": str(host / "tools"), "TMPDIR": str(host)}
    status = subprocess.run(command, cwd=host, env=environment).returncode
    assert {path.name for path in (host / "out").iterdir()} == {"gpu-report.md", "gpu-report.json"}
    report = json.loads((host / "out" / "gpu-report.json").read_text())
    return status, report, (host / "out" / "gpu-report.md").read_text()


def get_values(report):
    return {row["title"]: row["value"] for row in report["table"]}


def replace_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")


def test_rehearsal_without_packages_names_what_it_skipped(bundle):
    libraries = check_output(["ldd", bundle / "bin" / "gallop"], text=True).splitlines()
    for name in "libcurl", "libmicrohttpd", "libgnutls":
        assert any(name in line and str(bundle) in line for line in libraries)
    assert "--seconds" in check_output([bundle / "gpu-report", "--help"], text=True)

    status, report, markdown = run_report(bundle, "--family", DEMO / "target" / "config.json")
    parts = report["parts"]
    assert status == 0, markdown
    skipped = {name for name, part in parts.items() if part["status"] != "passed"}
    needs_gpu = {"sanitized-check", "sanitized-goldens", "two-stages-on-nccl", "cublas-floor"}
    needs_gpu |= {"timeline-round", "timeline-decode"}
    needs_packages = {"expanded-pair", "logprobs-config", "transformers"}
    assert skipped == needs_gpu | needs_packages | {"llama.cpp", "speculation-llama.cpp"}
    assert "needs numpy" in parts["expanded-pair"]["status"]
    rows = [row for row in report["table"] if row["target"] or "shape" in row["title"]]
    assert len(rows) == 11 and all(row["met"] is None for row in rows)
    assert [row["target"] for row in rows if not row["value"]] == [2.5, 5], "only these need a pair"
    assert rows[0]["value"] == parts["round"]["result"]["runs"][0]["round_ms"]["total"]
    assert rows[2]["value"] == parts["target-only"]["result"]["runs"][0]["tok_s"]
    values = get_values(report)
    assert values["Concurrency 128: gallop, target-only"] > 0
    assert values["Concurrency 128: gallop, speculative"] is None
    assert "rehearsal on the CPU" in markdown and "Backend operations" in markdown


def test_rehearsal_times_the_expanded_pair(bundle):
    status, report, markdown = run_report(bundle, "--only", "speculation", python=[sys.executable])
    assert status == 0 and report["parts"]["expanded-pair"]["status"] == "passed", markdown
    values = get_values(report)
    for count in 1, 8, 32, 128:
        assert values[f"Concurrency {count}: gallop, speculative"] > 0
        assert values[f"Concurrency {count}: gallop, target-only"] > 0
    assert values["Start to ready from cached files, with the draft"] > 0


def test_logprob_comparison_passes_gallop_and_fails_a_less_precise_engine(bundle):
    pytest.importorskip("transformers")
    arguments = {"python": [sys.executable]}
    status, report, markdown = run_report(bundle, "--only", "logprobs", **arguments)
    assert status == 0 and report["parts"]["logprobs-config"]["status"] == "passed", markdown

    gallop = bundle / "bin" / "gallop"
    gallop.rename(gallop.with_suffix(".real"))
    replace_program(gallop, 'exec "$0.real" "$@" --quantize q4')
    gallop.chmod(0o755)
    status, report, markdown = run_report(bundle, "--only", "logprobs", **arguments)
    assert status == 1, markdown
    assert not report["parts"]["logprobs-config"]["result"]["decode"]["median"]["passed"]


def test_failing_part_does_not_stop_the_rest(bundle):
    path = bundle / "bin" / "demo" / "golden.json"
    cases = json.loads(path.read_text())
    cases[0]["output_ids"][3] += 1
    path.write_text(json.dumps(cases))
    args = ["--only", "goldens|family|prefill-4k", "--family", 'no "such" file']
    status, report, markdown = run_report(bundle, *args)
    results = [part["status"].split(":")[0] for part in report["parts"].values()]
    assert status == 1 and results == ["failed", "passed", "failed", "skipped"]
    assert 'no "such" file' in markdown and "not measured" in markdown


def test_hanging_part_times_out(bundle):
    replace_program(bundle / "bin" / "engine.golden", f"exec {shutil.which('sleep')} 99")
    status, report, _ = run_report(bundle, "--only", "^goldens|prefill", "--seconds", "2")
    assert status == 1 and "not done in" in report["parts"]["goldens"]["status"]
    assert report["parts"]["prefill-4k"]["status"] == "not run: out of time"


def test_killed_report_leaves_the_finished_parts(bundle):
    replace_program(bundle / "bin" / "kernels.backend", "exit 0")
    replace_program(bundle / "bin" / "engine.golden", 'kill -KILL "$PPID"')
    status, report, _ = run_report(bundle, "--only", "^kernel-tests|^goldens")
    assert status == -9 and list(report["parts"]) == ["kernel-tests"]


def test_timeline_charges_overlapped_kernels_from_the_previous_end(tmp_path):
    gemm = "_ZN12_GLOBAL__N_111gemm_kernelILi64ELb1EEEv11gemm_params"
    kernels = [(0, 10, gemm), (2, 14, "_Z11norm_kernelPf"), (11, 44, gemm)]
    lines = [
        f"{100 * launch + start}000\t{100 * launch + end}000\t{launch}\t8x1x1\t2048\t{name}"
        for launch in range(3)
        for start, end, name in reversed(kernels)
    ]
    (tmp_path / "trace.1").write_text("\n".join([*lines, "900\t950\t7"]))
    (tmp_path / "trace.2").write_text("1\t2\t9\t1x1x1\t0\tnot_in_a_graph\n")
    script = ROOT / "bench" / "scripts" / "summarize_trace.py"
    output = check_output([*BARE_PYTHON, script, tmp_path / "trace"], text=True).splitlines()
    assert output[0] == "3 launches of 3 kernels, 44 us each:"
    assert output[4:] == [
        "| 30 | 1 | 30.0 | `gemm_kernel<64, true>` | 8x1x1 | 2 | norm_kernel |",
        "| 10 | 1 | 10.0 | `gemm_kernel<64, true>` | 8x1x1 | 2 | - |",
        "| 4 | 1 | 4.0 | `norm_kernel` | 8x1x1 | 2 | gemm_kernel |",
    ]


@pytest.mark.parametrize(
    "name, billions",
    [
        ("Qwen3-8B", 8.2),
        ("Qwen3-30B-A3B", 30.5),
        ("Qwen3.5-27B", 26.9),
        ("Qwen3-0.6B", 0.6),
        ("Llama-3.1-8B", 8.0),
        ("Qwen2.5-7B", 7.6),
        ("Qwen3.5-35B-A3B", 34.7),
    ],
)
def test_shapes_have_the_published_parameter_counts(name, billions):
    command = [GALLOP, "plan", CONFIGS / f"{name}.json", "--device-memory", "80GiB", "--json"]
    if name == "Qwen3-8B":
        command += ["--draft", CONFIGS / "Qwen3-8B-DFlash.json"]
    plan = json.loads(check_output(command))
    assert plan["fits"] and round(plan["stages"][0]["weights_bytes"] / 2e9, 1) == billions
