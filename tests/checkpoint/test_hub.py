"""Downloads, against a mock hub and beside huggingface_hub."""

import contextlib
import hashlib
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoints import get_tool_error, get_tool_output, run_tool
from mock_hub import MockHub

MODEL = "owner/model"
MAIN_ROUTE = f"/api/models/{MODEL}/revision/main"
INDEX = "model.safetensors.index.json"
SHARDS = {f"part {i}.safetensors": random.Random(i).randbytes(300_000) for i in (1, 2)}
METADATA_FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', "chat_template.jinja": b""}
METADATA_FILES |= {
    "hf_quant_config.json": b"{ }",
    "additional_chat_templates/tool_use.jinja": b"tools",
}
REQUIRED_FILES = (
    METADATA_FILES | SHARDS | {INDEX: json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()}
)
UNUSED_FILES = {"README.md": b"hello", "consolidated.safetensors": b"x", "onnx/config.json": b"y"}


@pytest.fixture
def hub(tmp_path):
    with contextlib.closing(MockHub(tmp_path / "home")) as mock:
        mock.publish(MODEL, UNUSED_FILES | REQUIRED_FILES)
        yield mock


def resolve(hub, model=MODEL, *args, **settings):
    return Path(
        get_tool_output("resolve", model, *args, env=hub.make_environment(**settings))
        .decode()
        .strip()
    )


def get_resolve_error(hub, model=MODEL, *args, **settings):
    return get_tool_error("resolve", model, *args, env=hub.make_environment(**settings))


def read_files(directory):
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()
    }


def download_with_huggingface_hub(hub, patterns, revision=None, **settings):
    code = "from huggingface_hub import snapshot_download\n"
    code += (
        f"print(snapshot_download({MODEL!r}, allow_patterns={patterns!r}, revision={revision!r}))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=hub.make_environment(**settings)
    )
    return Path(output.decode().strip())


def get_blob_sizes(hub):
    return {path.name: path.stat().st_size for path in hub.home.glob("hub/*/blobs/*")}


def assert_cache_is_incomplete(hub):
    assert not list(hub.home.glob("hub/*/snapshots/*/*.safetensors"))
    assert all(
        size < 1000 or name.endswith(".incomplete") for name, size in get_blob_sizes(hub).items()
    )
    assert "not fully cached" in get_resolve_error(hub, HF_HUB_OFFLINE="1")


def test_only_required_files_are_downloaded_and_a_restart_queries_only_the_commit(hub):
    hub.links_url = hub.storage_url
    assert read_files(resolve(hub, MODEL, "no-weights")) == METADATA_FILES
    directory = resolve(hub)
    assert read_files(directory) == REQUIRED_FILES
    assert not any(r.is_storage and r.path.startswith("/api") for r in hub.requests)
    hub.requests.clear()
    (directory / "config.json").write_text('{"edited": true}')
    assert resolve(hub) == directory and [r.path for r in hub.requests] == [MAIN_ROUTE]
    assert "edited" in (directory / "config.json").read_text()
    hub.publish(MODEL, REQUIRED_FILES)
    assert "edited" in (resolve(hub) / "config.json").read_text()


def test_huggingface_hub_uses_gallops_download(hub):
    directory = resolve(hub)
    assert download_with_huggingface_hub(hub, list(REQUIRED_FILES), HF_HUB_OFFLINE="1") == directory
    hub.requests.clear()
    assert (
        download_with_huggingface_hub(hub, None) == directory
        and read_files(directory) == REQUIRED_FILES | UNUSED_FILES
    )
    assert not any(r.is_storage and "part" in r.path for r in hub.requests)


def test_gallop_uses_huggingface_hubs_download(hub):
    directory = download_with_huggingface_hub(hub, None)
    hub.requests.clear()
    assert resolve(hub) == directory and [r.path for r in hub.requests] == [MAIN_ROUTE]

    hub.requests.clear()
    shutil.rmtree(directory.parents[1] / "trees")  # as older versions leave it
    assert resolve(hub, HF_HUB_OFFLINE="true") == directory and not hub.requests
    (directory / "chat_template.jinja").unlink()
    assert read_files(resolve(hub)) == REQUIRED_FILES | UNUSED_FILES
    assert not any("/resolve/" in r.path for r in hub.requests)

    shutil.rmtree(directory.parents[1] / "trees")
    hub.files.clear()
    assert resolve(hub) == directory


def test_the_cache_directory_follows_the_environment(hub, tmp_path):
    assert resolve(hub, HF_HUB_CACHE=str(tmp_path / "a")).parents[2] == tmp_path / "a"
    unset = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HOME": str(tmp_path)}
    assert (
        resolve(hub, **unset, HF_HOME="~/b", HF_ENDPOINT=hub.url + "/").parents[2]
        == tmp_path / "b/hub"
    )
    assert (
        resolve(hub, **unset, HF_HOME="", XDG_CACHE_HOME="").parents[2]
        == tmp_path / ".cache/huggingface/hub"
    )


@pytest.mark.parametrize("storage_host", ["localhost", "127.0.0.1"])
def test_the_token_goes_only_to_the_hub(hub, storage_host):
    hub.required_token, hub.storage_url = (
        "secret",
        f"http://{storage_host}:{hub.storage.server_port}",
    )
    assert "gated; accept its terms" in get_resolve_error(hub)
    line = get_resolve_error(hub, HF_TOKEN="wrong-one")
    assert "check that HF_TOKEN" in line and "wrong-one" not in line
    (hub.home / "token").write_bytes(b"secret\r\n")
    assert read_files(resolve(hub)) == REQUIRED_FILES
    assert {r.token for r in hub.requests if r.is_storage} == {None}


def test_an_invalid_model_name_is_explained(hub):
    assert "owner/modle: no such local directory, or model" in get_resolve_error(hub, "owner/modle")
    assert not hub.home.exists()
    hub.requests.clear()
    for name in "model", "./model", "../model", "a/b/c", "a--b/c", "a/b?c", "/model", "":
        assert "no such file or directory" in get_resolve_error(hub, name)
    assert not hub.requests
    hub.publish(MODEL, METADATA_FILES | {"pytorch_model.bin": b"x"})
    assert "no safetensors or GGUF weights" in get_resolve_error(hub)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_an_interrupted_download_resumes(hub, supports_ranges):
    hub.supports_ranges = supports_ranges
    hub.tamper = lambda body, first: body[: 100_000 - first]
    assert "run again to resume" in get_resolve_error(hub)
    assert_cache_is_incomplete(hub)
    hub.tamper = lambda body, first: body
    hub.requests.clear()
    assert read_files(resolve(hub)) == REQUIRED_FILES
    assert [r.range for r in hub.requests if r.is_storage] == ["bytes=100000-", None]


def test_a_download_survives_repeated_disconnects(hub):
    hub.tamper = lambda body, first: body[:40_000]
    assert read_files(resolve(hub)) == REQUIRED_FILES


@pytest.mark.parametrize("tamper", [lambda body, _: body[::-1], lambda body, _: body + b"more"])
def test_a_corrupt_download_is_discarded(hub, tamper):
    hub.tamper = tamper
    assert "does not match its checksum" in get_resolve_error(hub)
    assert_cache_is_incomplete(hub)
    assert max(get_blob_sizes(hub).values()) < 1000


def test_metadata_files_are_checksummed(hub):
    hub.files[MODEL]["config.json"] = b"[]"
    assert "config.json: the downloaded data does not match" in get_resolve_error(hub)


@pytest.mark.parametrize(
    "name, size", [("{}.incomplete", 9), ("{}.incomplete", 400_000), ("{}", 9)]
)
def test_corrupt_partial_files_and_blobs_are_replaced(hub, name, size):
    directory = resolve(hub, MODEL, "no-weights").parents[1] / "blobs"
    digest = hashlib.sha256(SHARDS["part 1.safetensors"]).hexdigest()
    (directory / name.format(digest)).write_bytes(bytes(size))
    assert read_files(resolve(hub)) == REQUIRED_FILES


@pytest.mark.parametrize(
    "name, size",
    [
        ("part 1.safetensors", 9),
        ("part 2.safetensors", 304_096),
        ("additional_chat_templates/tool_use.jinja", 0),
    ],
)
def test_a_linked_blob_of_the_wrong_size_is_downloaded_again(hub, name, size):
    (resolve(hub) / name).write_bytes(REQUIRED_FILES[name].ljust(size)[:size])
    assert "not fully cached" in get_resolve_error(hub, HF_HUB_OFFLINE="1")
    assert read_files(resolve(hub)) == REQUIRED_FILES


UPDATED_FILES = REQUIRED_FILES | {"config.json": b'{"new": 1}', "part 2.safetensors": b"retrained"}


def test_a_moved_branch_is_followed_online_and_cached_offline(hub):
    old = resolve(hub)
    hub.publish(MODEL, UPDATED_FILES)
    assert resolve(hub, HF_HUB_OFFLINE="1") == old
    assert (resolve(hub, MODEL, "no-weights") / "config.json").read_bytes() == b'{"new": 1}'
    assert resolve(hub, HF_HUB_OFFLINE="1") == old
    hub.requests.clear()
    new = resolve(hub)
    assert read_files(new) == UPDATED_FILES and read_files(old) == REQUIRED_FILES
    assert hub.list_downloads() == [("part 2.safetensors", None)]
    assert download_with_huggingface_hub(hub, list(REQUIRED_FILES), HF_HUB_OFFLINE="1") == new


def test_an_unavailable_hub_gets_one_request_and_then_the_cache_is_used(hub):
    cached, released = resolve(hub), threading.Event()
    hub.publish(MODEL, UPDATED_FILES)
    for intercept in lambda _: (429, {"Retry-After": 300}), lambda _: released.wait() and (500, {}):
        hub.intercept = intercept
        hub.requests.clear()
        assert resolve(hub, HF_HUB_ETAG_TIMEOUT="1") == cached and len(hub.requests) <= 1
    released.set()
    hub.intercept, hub.required_token = lambda _: None, "secret"
    assert resolve(hub) == cached
    hub.close()
    assert resolve(hub) == cached


@pytest.mark.parametrize("ref", ["v1.0", "refs/pr/1", None])
def test_a_revision_selects_its_commit(hub, ref):
    commit = hub.publish(MODEL, UPDATED_FILES, ref or "other")
    directory = resolve(hub, MODEL, f"revision={ref or commit}")
    assert directory.name == commit and read_files(directory) == UPDATED_FILES
    assert read_files(resolve(hub)) == REQUIRED_FILES
    assert (
        download_with_huggingface_hub(hub, list(REQUIRED_FILES), ref or commit, HF_HUB_OFFLINE="1")
        == directory
    )
    hub.requests.clear()
    assert resolve(hub, MODEL, f"revision={ref or commit}", HF_HUB_OFFLINE="1") == directory
    assert resolve(hub, MODEL, f"revision={commit}") == directory and not hub.requests


def test_an_unknown_revision_is_rejected_even_if_cached(hub):
    hub.publish(MODEL, UPDATED_FILES, "deleted")
    resolve(hub, MODEL, "revision=deleted")
    del hub.refs[MODEL, "deleted"]
    for revision in "deleted", "f" * 40:
        assert "has no such revision" in get_resolve_error(hub, MODEL, f"revision={revision}")
    assert "is not a branch, tag or commit" in get_resolve_error(hub, MODEL, "revision=../main")


def check_retry(home, route, status, headers, delay_s):
    """The route fails until `delay_s` after its first request."""
    failure_times = []

    def intercept(requested_route):
        now = time.monotonic()
        if requested_route == route and (not failure_times or now < failure_times[0] + delay_s):
            failure_times.append(now)
            return status, headers

    with contextlib.closing(MockHub(home)) as hub:
        hub.publish(MODEL, REQUIRED_FILES)
        hub.intercept = intercept
        assert read_files(resolve(hub)) == REQUIRED_FILES and len(failure_times) == 1


def test_a_transient_status_is_retried_after_the_delay_it_names(tmp_path):
    routes = "revision", "tree", "resolve", "storage"
    cases = [(r, status, {"Retry-After": 2}, 2) for r in routes for status in (408, 429, 503)]
    cases += [("tree", 429, {"RateLimit": '"api";r=0;t=2'}, 2), ("revision", 502, {}, 1)]
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda i: check_retry(tmp_path / str(i), *cases[i]), range(len(cases))))


@pytest.mark.parametrize(
    "status, delay_s, request_count, message",
    [(503, 0, 6, "status 503"), (429, 86400, 1, "run again in 86400 s"), (400, 0, 1, "status 400")],
)
def test_retries_are_bounded(hub, status, delay_s, request_count, message):
    hub.intercept = lambda _: (status, {"Retry-After": delay_s, "X-Error-Message": "Try later"})
    line = get_resolve_error(hub)
    assert message in line and "Try later" in line and len(hub.requests) == request_count


def test_an_expired_token_does_not_block_a_public_model(hub):
    hub.home.mkdir()
    (hub.home / "token").write_text("expired")
    result = run_tool("resolve", MODEL, env=hub.make_environment())
    assert read_files(Path(result.stdout.decode().strip())) == REQUIRED_FILES
    assert result.stderr.count(b"User Access Token is expired") == 1
    assert sum(r.token is not None for r in hub.requests) == 1
    assert "User Access Token is expired" in get_resolve_error(hub, "owner/private")


def test_a_full_disk_is_named_and_the_download_resumes(hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    line = get_tool_error("resolve", MODEL, env=hub.make_environment(), preexec_fn=limit_file_size)
    assert "cannot write" in line and "free disk space" in line
    assert_cache_is_incomplete(hub)
    assert read_files(resolve(hub)) == REQUIRED_FILES
    assert "bytes=50000-" in [r.range for r in hub.requests]


def test_a_file_larger_than_the_disk_is_not_started(hub):
    hub.entries[MODEL]["part 1.safetensors"]["size"] = 1 << 60
    assert "MB free; free disk space" in get_resolve_error(hub)
    assert not any(r.is_storage for r in hub.requests)


def test_processes_share_one_download(hub):
    hub.tamper = lambda body, first: time.sleep(0.1) or body
    with ThreadPoolExecutor() as pool:
        assert all(
            read_files(directory) == REQUIRED_FILES for directory in pool.map(resolve, [hub] * 4)
        )
    assert sum(r.is_storage for r in hub.requests) == len(SHARDS)


def test_path_traversal_in_a_listing_is_rejected(hub, tmp_path):
    name = "../../../../../escaped.safetensors"
    hub.publish(
        MODEL,
        METADATA_FILES | {name: b"x", INDEX: json.dumps({"weight_map": {"a": name}}).encode()},
    )
    assert "outside the model directory" in get_resolve_error(hub)
    hub.publish(MODEL, {"../../../../../escaped.gguf": b"x"})
    assert "outside the model directory" in get_resolve_error(hub)
    hub.publish(MODEL, REQUIRED_FILES)
    hub.entries[MODEL]["part 1.safetensors"]["lfs"]["oid"] = "../../../../escaped".ljust(64, "0")
    assert "no checksum" in get_resolve_error(hub)
    hub.reported_commit = "../../../../escaped".ljust(40, "0")
    assert "returned no commit hash" in get_resolve_error(hub)
    assert not list(tmp_path.rglob("escaped*"))


SPLIT = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
GGUFS = [
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "m-Q6_K.gguf",
    "m-UD-Q6_K.gguf",
    *SPLIT,
]


@pytest.mark.parametrize(
    "suffix, expected",
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":q8_0", SPLIT),
        (":m-Q6_K.gguf", ["m-Q6_K.gguf"]),
    ],
)
def test_a_quant_suffix_selects_its_files(hub, suffix, expected):
    hub.publish(MODEL, {name: name.encode() for name in GGUFS})
    path = resolve(hub, MODEL + suffix)
    [directory] = hub.home.glob("hub/*/snapshots/*")
    assert path == directory / expected[0] and read_files(directory) == {
        x: x.encode() for x in expected
    }
    shutil.rmtree(directory.parents[1] / "trees")
    assert resolve(hub, MODEL + suffix, HF_HUB_OFFLINE="1") == path


SIDECARS = [f"{prefix}-m-Q8_0.gguf" for prefix in ("dflash", "eagle3", "mmproj", "MTP/mtp", "mtp")]
SIDECARS += ["imatrix_m.gguf", "mtp-m-Q4_0.gguf"]


@pytest.mark.parametrize(
    "names, arguments, expected",
    [
        (["m-Q8_0.gguf"], [":Q8_0"], "m-Q8_0.gguf"),
        (["m-Q6_K.gguf"], [""], "m-Q6_K.gguf"),
        (["m-MTP-Q8_0.gguf"], [":Q8_0"], "m-MTP-Q8_0.gguf"),
        (["m-DFlash-Q8_0.gguf", "m-Q8_0.gguf"], [":Q8_0"], "m-Q8_0.gguf"),
        (["m-Q8_0.gguf", "m-imatrix-Q6_K.gguf"], [":Q6_K"], "m-imatrix-Q6_K.gguf"),
        (["m-Q8_0.gguf"], [":Q8_0", "draft"], "dflash-m-Q8_0.gguf"),
        (["m-Q8_0.gguf"], [":mtp-m-Q4_0.gguf"], "mtp-m-Q4_0.gguf"),
    ],
)
def test_a_sidecar_is_not_selected_as_the_model(hub, names, arguments, expected):
    hub.publish(MODEL, {name: name.encode() for name in SIDECARS + names})
    assert resolve(hub, MODEL + arguments[0], *arguments[1:]).read_text() == expected
    assert "has no Q4_0 file" in get_resolve_error(hub, MODEL + ":Q4_0")


def test_an_ambiguous_quant_lists_the_candidates(hub):
    assert "has no GGUF file" in get_resolve_error(hub, MODEL + ":Q4_0")
    hub.publish(MODEL, {name: name.encode() for name in GGUFS})
    assert "has no Q4_0 file; after a colon, name one of: m-BF16.gguf, " in get_resolve_error(
        hub, MODEL + ":Q4_0"
    )
    assert get_resolve_error(hub, MODEL + ":Q6_K").endswith("one of: m-Q6_K.gguf, m-UD-Q6_K.gguf")


def test_a_url_download_is_atomic(hub, tmp_path):
    url, path = f"{hub.url}/{MODEL}/resolve/main/part%201.safetensors", tmp_path / "new" / "file"
    data, env = SHARDS["part 1.safetensors"], hub.make_environment(HF_TOKEN="secret")
    assert "status 404" in get_tool_error("download", url + "x", path, env=env)
    assert "checksum" in get_tool_error("download", url, path, "0" * 64, env=env)
    hub.tamper = lambda body, first: body[:-1]
    get_tool_error("download", url, path, env=env)
    assert not path.exists()
    hub.tamper = lambda body, first: body
    get_tool_output("download", url, path, hashlib.sha256(data).hexdigest(), env=env)
    assert path.read_bytes() == data and not any(r.token for r in hub.requests)


TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize("name", ["tokenizer.json", TEMPLATE, INDEX])
def test_a_truncated_text_blob_is_replaced_once_the_hub_serves_it(hub, name):
    path = resolve(hub) / name
    path.write_bytes(REQUIRED_FILES[name][:4])
    hub.intercept = lambda route: (400, {}) if route == "resolve" else None
    run_tool("resolve", MODEL, env=hub.make_environment())
    assert path.read_bytes() == REQUIRED_FILES[name][:4]
    hub.intercept = lambda _: None
    assert read_files(resolve(hub)) == REQUIRED_FILES


@pytest.mark.parametrize(
    "name, content",
    [("tokenizer.json", b'{"a": 1, "typo": 2,}'), ("tokenizer.json", b'{"b",}'), (TEMPLATE, b"x")],
)
def test_an_edited_text_blob_is_kept_even_if_invalid(hub, name, content):
    (resolve(hub) / name).write_bytes(content)
    assert (resolve(hub) / name).read_bytes() == content


@pytest.mark.parametrize("replaces_link", [True, False])
@pytest.mark.parametrize("content", [b'{"edited": true}', b"[]"])
def test_an_edited_config_keeps_its_commit(hub, content, replaces_link):
    old = resolve(hub)
    if replaces_link:  # as sed -i does
        (old / "config.json").unlink()
    (old / "config.json").write_bytes(content)
    commit = hub.publish(MODEL, UPDATED_FILES)
    result = run_tool("resolve", MODEL, env=hub.make_environment())
    assert result.stdout.decode().strip() == str(old)
    assert b"config.json was edited" in result.stderr
    assert f"--revision {commit}" in result.stderr.decode()
    assert read_files(resolve(hub, MODEL, f"revision={commit}")) == UPDATED_FILES
    assert (resolve(hub) / "config.json").read_bytes() == content


def test_an_unedited_copy_or_a_truncated_blob_does_not_keep_its_commit(hub):
    old = resolve(hub)
    (old / "config.json").unlink()
    (old / "config.json").write_bytes(REQUIRED_FILES["config.json"])
    (old / TEMPLATE).write_bytes(REQUIRED_FILES[TEMPLATE][:2])
    hub.publish(MODEL, UPDATED_FILES)
    assert read_files(resolve(hub)) == UPDATED_FILES
