"""HTTP client helpers for the server tests, and lookup of the demo model's golden outputs."""

import http.client
import json
import socket
import time
import urllib.parse

from harness import load_golden_cases


def find_golden_case(question, thinking=False):
    """Returns the golden case whose last message starts with `question`."""
    return next(
        c
        for c in load_golden_cases()
        if c["messages"][-1]["content"].startswith(question) and c["enable_thinking"] == thinking
    )


def make_chat_options(golden_case):
    """Returns the chat options, other than `messages`, that reproduce `golden_case`."""
    return {
        "temperature": 0,
        "max_tokens": golden_case["max_new_tokens"],
        "chat_template_kwargs": {"enable_thinking": golden_case["enable_thinking"]},
    }


def parse_events(raw):
    """Parses an SSE stream's JSON events. `raw` must be valid UTF-8 and end with [DONE]."""
    *events, done, rest = raw.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def request_stream(server, path, body):
    status, raw = server.request(path, {**body, "stream": True})
    assert status == 200, raw
    return parse_events(raw)


def request_error(server, path, body, status=400, headers=None):
    actual_status, raw = server.request(path, body, headers)
    assert actual_status == status, raw
    return json.loads(raw)["error"]


def get_address(server):
    url = urllib.parse.urlsplit(server.url)
    return url.hostname, url.port


def encode_post_request(path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def send_request(server, path, body, receive_bytes=None):
    """Sends a POST request on a new socket and returns the socket without reading it."""
    connection = socket.socket()
    connection.settimeout(300)
    if receive_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.connect(get_address(server))
    connection.sendall(encode_post_request(path, body))
    return connection


def receive_response(connection):
    """Reads the headers from a send_request() socket, which closes with the response."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    connection.close()
    return response


def get_stats(server):
    return server.json("/server_info")["internal_states"][0]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_until_idle(server):
    wait_until(lambda: server.json("/get_load")[0]["num_reqs"] == 0)
    return get_stats(server)
