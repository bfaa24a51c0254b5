"""Access control: Host and Origin checks, and the API key."""

import subprocess

import pytest
from clients import request_error
from harness import GALLOP, serve

KEY = "s3cret-key"
REQUEST = {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example"},
        {"Host": "127.0.0.1.site.example:80"},
        {"Host": "localhost:80@site.example"},
        {"Host": "site.example", "Origin": "http://site.example"},
        {"Origin": "https://site.example"},
        {"Origin": "http://localhost.site.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_cross_site_request_is_rejected(server, headers):
    request_error(server, "/generate", REQUEST, 403, headers)
    request_error(server, "/flush_cache", None, 403, headers)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:30000", "[::1]:8"])
def test_loopback_host_names_are_accepted(server, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Authorization": "Bearer None"}
    assert server.request("/generate", REQUEST, headers)[0] == 200


def test_api_key_is_required_except_for_health_and_page():
    with serve(env={"GALLOP_API_KEY": KEY}) as server:
        for path in "/health", "/health_generate", "/":
            assert server.request(path)[0] == 200
        for path in (
            "/v1/models",
            "/metrics",
            "/server_info",
            "/flush_cache",
            "/get_load",
            "/nothing",
        ):
            request_error(server, path, None, 401)
        for path in "/generate", "/v1/messages", "/tokenize", "/abort_request":
            for invalid_key in "", KEY[:-1], KEY + "x":
                request_error(
                    server, path, REQUEST, 401, {"Authorization": f"Bearer {invalid_key}"}
                )
        for valid_headers in {"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}:
            assert server.request("/generate", REQUEST, valid_headers)[0] == 200
            assert KEY.encode() not in server.request("/server_info", None, valid_headers)[1]
        assert KEY[:-1] not in server.read_log()


def test_non_loopback_host_requires_api_key():
    command = [GALLOP, "serve", "--host", "0.0.0.0", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env={})
    assert result.returncode == 1
    assert "--api-key" in result.stderr and "--no-auth" in result.stderr
