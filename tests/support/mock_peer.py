"""A mock OpenAI-compatible server. Run as a program, it emulates llama-server."""

import contextlib
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_body(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        routes = {"/v1/models": {"data": [{"id": "mock-model"}]}, "/props": {"build_info": "b1"}}
        routes["/metrics"] = (
            b"#\nllamacpp:spec_decode_num_drafts_total %d\n" % self.server.round_count
        )
        body = {**routes, **self.server.files}.get(self.path)
        self.server.record_call(self.path, None)
        self.server.authorizations.add(self.headers["Authorization"])
        self.send_body(404 if body is None else 200, body or {})

    def do_POST(self):
        peer = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        peer.record_call(self.path, body)
        peer.authorizations.add(self.headers["Authorization"])
        if not self.path.startswith("/v1/"):
            self.send_body(200 if self.path.startswith(peer.flush_path) else 404, {})
        elif time.monotonic() < peer.ready_at:
            self.send_body(503, {"error": {"message": "Loading model"}})
        else:
            with contextlib.suppress(ConnectionError):
                peer.generate(self, body)

    def send_event(self, event):
        self.wfile.write(b"data: " + json.dumps(event).encode() + b"\r\n\r\n")

    def send_delta(self, delta, finish_reason=None):
        self.send_event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def stream(self, content="abc", chunk_count=3, token_count=12, wait=lambda: None, timings=None):
        self.server.round_count += 2
        self.send_body(200, b": a comment\n\n")
        self.send_delta({"role": "assistant", "content": ""})
        for _ in range(chunk_count):
            wait()
            self.send_delta({"content": content})
        self.send_delta({}, "length")
        if token_count:
            usage = {"prompt_tokens": 9, "completion_tokens": token_count}
            self.send_event({"choices": [], "usage": usage, "timings": timings})
        self.wfile.write(b"data: [DONE]\n\n")


class Peer(ThreadingHTTPServer):
    request_queue_size = 128
    round_count = 0

    def __init__(self, generate=None, flush_path="/flush_cache", files=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.generate = generate or (lambda handler, body: handler.stream())
        self.flush_path, self.files = flush_path, files or {}
        self.calls, self.ready_at, self.authorizations = [], 0.0, set()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def record_call(self, path, body):
        self.calls.append((path, body))

    def get_request_bodies(self):
        return [body for path, body in self.calls if path.startswith("/v1/") and body]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def run_as_llama_server():
    def write_log(entry):
        with open(os.environ["MOCK_LOG"], "a") as file:
            file.write(json.dumps(entry) + "\n")

    write_log({"argv": sys.argv[1:], "pid": os.getpid()})
    peer = Peer(flush_path="/slots/", port=int(sys.argv[sys.argv.index("--port") + 1]))
    peer.ready_at = time.monotonic() + 0.1
    peer.record_call = lambda path, body: write_log(
        {"path": path, **({"body": body} if body else {})}
    )
    peer.serve_forever()


if __name__ == "__main__":
    run_as_llama_server()
