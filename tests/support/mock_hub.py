"""A Hugging Face hub on loopback. Like the real one, it sends large files from another address."""

import contextlib
import hashlib
import json
import os
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

Request = namedtuple("Request", "is_storage path token range")
Commit = namedtuple("Commit", "files entries")
FILES_PER_PAGE = 3


def make_tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    is_large = name.endswith((".safetensors", ".gguf"))
    git_content = b"a pointer" if is_large else bytes(data)
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(git_content) + git_content).hexdigest()
    if is_large:
        entry["lfs"] = {
            "oid": hashlib.sha256(data).hexdigest(),
            "size": len(data),
            "pointerSize": 9,
        }
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body if sent is None else sent)

    def send_file(self, hub, data, headers):
        requested = self.headers["Range"] if hub.supports_ranges else None
        start, last = (requested or "bytes=0-").removeprefix("bytes=").split("-")
        first = int(start)
        body = data[first : int(last) + 1 if last else None]
        if requested:
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
        sent = hub.tamper(body, first) if self.server is hub.storage else body
        self.reply(206 if requested else 200, max(body, sent, key=len), headers, sent)

    def send_listing(self, hub, entries, query):
        first = int(parse_qs(query).get("cursor", [0])[0])
        end = first + FILES_PER_PAGE
        # As from a mirror, the link names another address.
        link = f"{hub.links_url}{urlsplit(self.path).path}?recursive=true&cursor={end}"
        headers = {"Link": f'<{link}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[first:end]).encode(), headers)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        token, is_storage = self.headers["Authorization"], self.server is hub.storage
        hub.requests.append(Request(is_storage, unquote(url.path), token, self.headers["Range"]))
        segments = url.path.removeprefix("/api/models")[1:].split("/")
        owner, repo, route, revision, *rest = map(unquote, segments)
        model, name = f"{owner}/{repo}", "/".join(rest)
        if response := hub.intercept("storage" if is_storage else route):
            return self.reply(response[0], headers=response[1])
        if token == "Bearer expired":
            return self.reply(401, headers={"X-Error-Message": "User Access Token is expired"})
        if model not in hub.files:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get((model, revision), revision)
        if commit not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, entries = hub.commits[commit]
        if route == "revision":
            info = {"id": model, "sha": hub.reported_commit or commit}
            return self.reply(200, json.dumps(info).encode())
        if route == "tree":
            return self.send_listing(hub, list(entries.values()), url.query)
        if hub.required_token and not is_storage and token != f"Bearer {hub.required_token}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        entry = entries[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if "lfs" in entry and not is_storage:
            headers |= {
                "Location": hub.storage_url + quote(unquote(url.path)),
                "X-Linked-Size": entry["size"],
            }
            return self.reply(302, headers=headers)
        return self.send_file(hub, files[name], headers)

    do_HEAD = do_GET


class MockHub:
    def __init__(self, home):
        self.home, self.requests = home, []
        self.files, self.entries = {}, {}  # of each model's latest commit
        self.refs, self.commits = {}, {}
        self.reported_commit = None  # overrides the commit of every revision
        self.intercept = lambda route: None  # or (status, headers) to answer with
        self.required_token = None  # the token that downloads need
        self.supports_ranges = True
        self.tamper = lambda body, first: body  # returns the bytes that storage sends
        self.api, self.storage = servers = [
            ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)
        ]
        for server in servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.url = self.links_url = f"http://127.0.0.1:{self.api.server_port}"
        self.storage_url = f"http://localhost:{self.storage.server_port}"

    def publish(self, model, files, revision="main"):
        """Points `revision` at a new commit, and returns that commit."""
        self.files[model] = files
        self.entries[model] = {name: make_tree_entry(name, data) for name, data in files.items()}
        commit = self.refs[model, revision] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = Commit(files, self.entries[model])
        return commit

    def get_client_variables(self):
        """The environment variables that direct a client to this hub."""
        return {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url, "no_proxy": "*"}

    def make_environment(self, **extra):
        return {k: v for k, v in (os.environ | self.get_client_variables() | extra).items() if v}

    def list_downloads(self):
        """(file name, Range header) of each request for a large file."""
        return [(r.path.rsplit("/", 1)[1], r.range) for r in self.requests if r.is_storage]

    def close(self):
        for server in self.api, self.storage:
            server.shutdown()
            server.server_close()
