"""A stand-in for the Hugging Face hub on loopback, with one model, for the real huggingface_hub client."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

MODEL = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # each one's files
        self.revisions = {}  # each name's commit
        self.cut_short = set()  # the files of which only half arrives
        self.downloads = []
        self.away = False
        self.access = "open"  # or "gated", "private", or "scoped": gated, for a token with too few rights
        self.token = "hf_right_secret"
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        is_file = path.startswith(f"/{MODEL}/resolve/")
        allowed = self.headers["authorization"] == f"Bearer {hub.token}"
        if hub.away:
            return None
        if MODEL not in path or (hub.access == "private" and not allowed):
            return self._refuse(401, "RepoNotFound")
        if hub.access == "gated" and is_file and not allowed:
            return self._refuse(401, "GatedRepo")
        if hub.access == "scoped" and is_file and not allowed:
            return self._refuse(403, "")
        # What follows the model is /resolve/REVISION/FILE, /revision/REVISION, or nothing.
        _, _, revision, *name = (path.partition(MODEL)[2] or "/revision/main").split("/")
        commit = hub.revisions.get(revision)
        if commit is None:
            return self._refuse(404, "RevisionNotFound")
        if is_file:
            return self._file(commit, "/".join(name))
        siblings = [{"rfilename": name} for name in hub.commits[commit]]
        return self._reply(200, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode(), {})

    do_HEAD = do_GET

    def _file(self, commit, name):
        content = self.server.commits[commit][name]
        headers = {"x-repo-commit": commit, "etag": hashlib.sha1(content).hexdigest()}
        start = int(self.headers.get("range", "0").removeprefix("bytes=").removesuffix("-"))
        if self.command == "GET":
            self.server.downloads.append(name)
            if name in self.server.cut_short:
                content = content[: len(content) // 2]
        self._reply(206 if start else 200, content[start:], headers)

    def _refuse(self, status, code):
        # As a careless proxy might, it quotes the caller's credentials.
        message = f"Refused: {self.headers['authorization']}"
        self._reply(status, b"", {"x-error-code": code, "x-error-message": message})

    def _reply(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "content-length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *args):
        pass
