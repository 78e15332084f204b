"""A Hugging Face hub on loopback, with commits, revisions and ranges, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # the files of each, by repository and hash
        self.revisions = {}  # the hash of each, by repository and name
        self.requests = []  # their headers
        self.downloads = []  # the files that were asked for whole
        self.ranges = []  # file, start and stop
        self.faults = {}  # status and headers, by file, or by None for the listing
        self.serves_ranges = True
        self.after_download = lambda file: None

    def push(self, repository, files, revision="main"):
        """A new commit, with these files over the revision's others. A file is its bytes, or a path."""
        before = self.commits.get((repository, self.revisions.get((repository, revision))), {})
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        added = {name: file if isinstance(file, bytes) else file.read_bytes() for name, file in files.items()}
        self.commits[repository, commit] = before | added
        self.revisions[repository, revision] = commit
        return commit

    def push_folder(self, repository, folder):
        return self.push(repository, {file.name: file for file in folder.iterdir()})

    def weights_downloaded(self):
        return [file for file in self.downloads if file.endswith((".gguf", ".safetensors"))]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(self.headers)
        if not (match := _LISTING.fullmatch(path) or _FILE.fullmatch(path)):
            return self.answer(404)
        repository, revision, file = (*(part and unquote(part) for part in match.groups()), None)[:3]
        if file in hub.faults:
            return self.answer(hub.faults[file][0], headers=hub.faults[file][1])
        known = [commit for owner, commit in hub.commits if owner == repository]
        by_hash = next((commit for commit in known if commit.startswith(revision or "main")), None)
        if not (commit := hub.revisions.get((repository, revision or "main"), by_hash)):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        files = hub.commits[repository, commit]
        if file is None:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(listing).encode())
        return self.send_file(file, files[file], commit)

    do_HEAD = do_GET

    def send_file(self, name, content, commit):
        hub, headers = self.server, {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, len(content))
            hub.ranges.append((name, start, stop))
            if start >= stop:
                return self.answer(416)
            if hub.serves_ranges:
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
                return self.answer(206, content[start:stop], headers)
        elif self.command == "GET":
            hub.downloads.append(name)
            hub.after_download(name)
        return self.answer(200, content, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client has what it wanted
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, monkeypatch):
    """The client goes to this hub, with no token, and keeps its cache in `folder`."""
    with Hub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(folder))
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
