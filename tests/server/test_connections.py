"""Concurrent clients, disconnects, stalled readers, a full queue, and graceful shutdown."""

import http.client
import json
import os
import resource
import select
import signal
import socket
import subprocess

import pytest
from clients import (
    encode_post_request,
    find_golden_case,
    get_address,
    get_stats,
    parse_events,
    receive_response,
    request_error,
    send_request,
    wait_until,
    wait_until_idle,
)
from harness import GALLOP, serve
from soak import get_resident_mib

HELLO = find_golden_case("Say hello in Russian")
SHORT_REQUEST = {"text": HELLO["prompt"], "sampling_params": {"temperature": 0}}


def make_long_request(n=128, **fields):
    """Returns a request that takes minutes on an engine that runs one sequence at a time."""
    options = {"ignore_eos": True, "max_new_tokens": None, "n": n}
    return {"text": ["Hi"] * 8, "sampling_params": options, **fields}


@pytest.fixture(scope="module")
def serial_server():
    with serve("--max-running-requests", 1, "--speculate", "off", "--threads", 1) as running:
        yield running


def wait_until_busy(server):
    wait_until(lambda: get_stats(server)["n_running"] != 0)


@pytest.mark.parametrize("is_stream", [False, True])
def test_disconnect_cancels_running_and_queued_sequences(serial_server, is_stream):
    before = get_stats(serial_server)
    with send_request(serial_server, "/generate", make_long_request(stream=is_stream)):
        wait_until_busy(serial_server)
        with send_request(serial_server, "/generate", make_long_request(stream=is_stream)):
            wait_until(lambda: get_stats(serial_server)["n_waiting"] > 1024)
        wait_until(lambda: get_stats(serial_server)["n_waiting"] < 1024)
        assert serial_server.request("/flush_cache")[0] == 400
        assert serial_server.request("/health_generate")[0] == 200
    after = wait_until_idle(serial_server)
    assert after["n_used_tokens"] == 0
    assert after["n_prompt_tokens"] - before["n_prompt_tokens"] < 1024, (
        "most prompts must never be prefilled"
    )


def test_abort_ends_the_named_request_only(serial_server):
    kept = send_request(serial_server, "/generate", make_long_request(rid="kept"))
    wait_until_busy(serial_server)
    named = send_request(serial_server, "/generate", {**SHORT_REQUEST, "rid": "named"})
    chat = send_request(
        serial_server, "/v1/chat/completions", {"messages": HELLO["messages"], "stream": True}
    )
    chat_response = receive_response(chat)
    while not select.select([named], [], [], 0.01)[0]:
        serial_server.request("/abort_request", {"rid": "named"})
    assert json.load(receive_response(named))["meta_info"]["finish_reason"]["type"] == "abort"
    serial_server.request("/abort_request", {"rid": ""})
    assert get_stats(serial_server)["n_waiting"] > 1
    serial_server.request("/abort_request", {"abort_all": True})
    assert json.load(receive_response(kept))[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert parse_events(chat_response.read())[-1]["error"]["code"] == "request_aborted"


def test_full_queue_returns_429_with_retry_after(serial_server):
    open_responses = [
        receive_response(send_request(serial_server, "/generate", make_long_request(stream=True)))
        for _ in range(8)
    ]
    assert [response.status for response in open_responses] == [200] * 8
    rejected = receive_response(send_request(serial_server, "/generate", make_long_request()))
    assert (rejected.status, rejected.headers["Retry-After"]) == (429, "1")
    assert serial_server.request("/health")[0] == 200
    for response in open_responses:
        response.close()
    wait_until_idle(serial_server)
    assert serial_server.json("/generate", SHORT_REQUEST)["text"] == HELLO["text"]


def test_queued_token_ids_are_not_kept_as_json(serial_server):
    body = make_long_request(n=1, stream=True, text=None, input_ids=[[7] * 1000] * 100)
    before = get_resident_mib(serial_server)
    open_responses = [
        receive_response(send_request(serial_server, "/generate", body)) for _ in range(40)
    ]
    assert [response.status for response in open_responses] == [200] * 40
    # Parsed, these four million ids would take over 400 MiB.
    assert get_resident_mib(serial_server) - before < 250
    for response in open_responses:
        response.close()
    wait_until_idle(serial_server)


def test_parsed_json_counts_towards_body_memory_limit(serial_server):
    # 2 MB on the wire, and nearly 80 MB once parsed.
    body = make_long_request(n=1, stream=True, text=["Hi"] * 100, unknown=[0] * 700_000)
    before = get_resident_mib(serial_server)
    responses = [
        receive_response(send_request(serial_server, "/generate", body)) for _ in range(20)
    ]
    assert get_resident_mib(serial_server) - before < 1024 + 4 * 80, "limit + one body per worker"
    assert {response.status for response in responses[:10]} == {200}
    assert (responses[-1].status, json.load(responses[-1])["error"]["code"]) == (503, "overloaded")
    for response in responses:
        response.close()
    wait_until_idle(serial_server)
    with receive_response(send_request(serial_server, "/generate", body)) as retried:
        assert retried.status == 200
    wait_until_idle(serial_server)


def test_1000_concurrent_streams_complete(serial_server):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    request = {"prompt": HELLO["prompt"], "temperature": 0, "max_tokens": 3, "stream": True}
    expected = serial_server.json("/v1/completions", {**request, "stream": False})["choices"][0][
        "text"
    ]
    with send_request(serial_server, "/generate", make_long_request()):
        wait_until_busy(serial_server)
        responses = [
            receive_response(send_request(serial_server, "/v1/completions", request))
            for _ in range(1000)
        ]
        assert get_stats(serial_server)["n_waiting"] > 1000
    for response in responses:
        assert "".join(e["choices"][0]["text"] for e in parse_events(response.read())) == expected


def test_stalled_reader_blocks_no_request_and_loses_no_output(server):
    request = {"messages": HELLO["messages"], "stream": True, "max_tokens": 300, "n": 24}
    request |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    stalled = receive_response(
        send_request(server, "/v1/chat/completions", request, receive_bytes=1024)
    )
    with socket.create_connection(get_address(server)) as partial_connection:
        partial_connection.sendall(
            b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        wait_until_idle(server)
        assert server.json("/generate", SHORT_REQUEST)["text"] == HELLO["text"]
    raw = stalled.read()
    assert len(raw) > 8 << 20, "must exceed the socket buffers"
    logprobs = [e["choices"][0].get("logprobs") for e in parse_events(raw)]
    assert sum(len(s["content"]) for s in logprobs if s) == 300 * 24


def test_disconnect_during_request_closes_socket(server):
    def count_open_files():
        return len(os.listdir(f"/proc/{server.process.pid}/fd"))

    before, request = count_open_files(), encode_post_request("/generate", SHORT_REQUEST)
    for n in range(1, len(request)):
        with socket.create_connection(get_address(server)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)  # Send with the FIN.
            connection.sendall(request[:n])
    assert server.request("/health")[0] == 200
    wait_until(lambda: count_open_files() <= before)


def test_large_non_streaming_response_is_complete(server):
    request = {"prompt": [[5] * 500] * 4, "echo": True, "logprobs": 20, "max_tokens": 1}
    choices = server.json("/v1/completions", request)["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [501] * 4


def test_keep_alive_comments_are_opt_in(serial_server):
    chat = {"messages": HELLO["messages"], "stream": True, "max_tokens": 2}
    keep_alive_request = {**chat, "stream_options": {"keep_alive": True}}
    with send_request(serial_server, "/generate", make_long_request()):
        wait_until_busy(serial_server)
        default_stream = receive_response(send_request(serial_server, "/v1/chat/completions", chat))
        anthropic_stream = receive_response(send_request(serial_server, "/v1/messages", chat))
        kept = receive_response(
            send_request(serial_server, "/v1/chat/completions", keep_alive_request)
        )
        assert kept.readline() == b": keep-alive\n"
        assert anthropic_stream.readline() == b"event: ping\n"
    assert parse_events(default_stream.read())


def test_oversized_body_is_rejected(server):
    oversized_body = b" " * ((32 << 20) + 1)
    assert "32 MiB" in request_error(server, "/generate", oversized_body, 413)["message"]
    chunked = http.client.HTTPConnection(*get_address(server))
    chunked.request("POST", "/generate", iter([oversized_body]))
    assert chunked.getresponse().status == 413
    with socket.create_connection(get_address(server)) as connection:
        head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
        connection.sendall(head)
        assert receive_response(connection).status == 413


def test_sigterm_drains_running_requests_and_rejects_new_ones():
    with serve("--max-running-requests", 1, "--threads", 1) as server:
        with send_request(server, "/generate", make_long_request()):
            wait_until_busy(server)
            queued = receive_response(
                send_request(server, "/generate", {**SHORT_REQUEST, "stream": True})
            )
            server.process.terminate()
            wait_until(lambda: server.request("/health")[0] != 200)
            rejected = receive_response(send_request(server, "/generate", SHORT_REQUEST))
            assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
        assert parse_events(queued.read())[-1]["text"] == HELLO["text"]
        assert server.process.wait(60) == 0


def test_second_sigterm_exits_immediately():
    with (
        serve("--max-running-requests", 1) as server,
        send_request(server, "/generate", make_long_request()),
    ):
        wait_until_busy(server)
        server.process.terminate()
        wait_until(lambda: server.request("/health")[0] != 200)
        server.process.terminate()
        assert server.process.wait(60) == 128 + signal.SIGTERM


def test_port_in_use_error_suggests_port_option(server):
    command = [GALLOP, "serve", "--port", str(get_address(server)[1])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "already in use; choose another with --port" in result.stderr
