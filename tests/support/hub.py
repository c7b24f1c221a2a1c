"""A stand-in for the Hugging Face Hub on loopback: enough of its HTTP API to download and to upload."""

import base64
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SILENCE = "silence"


def _sha(data):
    return hashlib.sha1(data).hexdigest()


def _listing(files):
    return [{"type": "file", "path": name, "size": len(data), "oid": _sha(data)} for name, data in files.items()]


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch) -> {path: bytes}
        self.uploads = {}  # repository -> {path: bytes}
        self.private = set()  # repositories
        self.tokens = set()
        self.refuse = None  # requests with this in their path get a 403
        self.requests = []  # the path of each
        self.fault = lambda path: None  # may return an HTTP status to fail a request with, or SILENCE
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fail(self, fault, times=None, where=""):
        """Fail the next requests that have `where` in their path, or all of them."""
        faults = itertools.repeat(fault) if times is None else itertools.repeat(fault, times)
        self.fault = lambda path: next(faults, None) if where in path else None

    def shutdown(self):
        self.closing.set()
        super().shutdown()

    def host(self, repository, folder, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.revisions[repository, branch] = files

    def set_visibility(self, repository, request):
        if request.get("private") or request.get("visibility") == "private":
            self.private.add(repository)

    def find(self, repository, revision):
        for (name, branch), files in self.revisions.items():
            commit = _sha(f"{name}@{branch}".encode())
            if name == repository and (revision or "main") in (branch, commit):
                return commit, files
        return None, {}


class _HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def failed(self):
        self.server.requests.append(self.path)
        if (fault := self.server.fault(self.path)) == SILENCE:
            self.server.closing.wait()
        elif fault:
            self.reply({"error": "try later"}, fault)
        return bool(fault)

    def do_GET(self):
        if self.failed():
            return None
        path = unquote(urlsplit(self.path).path)
        if match := re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            commit, files = self.server.find(match[1], match[2])
            if match[3] in files:
                return self.reply(files[match[3]], ETag=_sha(files[match[3]]), X_Repo_Commit=commit)
            if commit:
                return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        elif match := re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path):
            commit, files = self.server.find(match[1], match[3])
            if commit and match[2] == "tree":
                return self.reply(_listing(files))
            if commit:
                about = {"id": match[1], "sha": commit, "private": match[1] in self.server.private}
                return self.reply(about | {"siblings": [{"rfilename": name} for name in files]})
        elif match := re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)/tree/([^/]+)/(.+)", path):
            _, files = self.server.find(match[1], match[2])
            if inside := {name: data for name, data in files.items() if name.startswith(f"{match[3]}/")}:
                return self.reply(_listing(inside))
            return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound")
        return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.failed():
            return None
        hub.tokens.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if hub.refuse and hub.refuse in path:
            return self.reply({"error": "forbidden"}, 403)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            if (name, "main") not in hub.revisions:
                hub.revisions[name, "main"] = {}
                hub.set_visibility(name, request)
            return self.reply({"url": f"{hub.url}/{name}"})
        if match := re.fullmatch(r"/api/datasets/(.+)/paths-info/(.+)", path):
            _, files = hub.find(match[1], match[2])
            return self.reply(_listing({name: files[name] for name in files if name in unquote(body.decode())}))
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            rows = list(map(json.loads, body.splitlines()))
            for gone in (row["value"]["path"] for row in rows if row["key"] == "deletedFile"):
                del hub.revisions[match[1], "main"][gone]
            files = [row["value"] for row in rows if row["key"] == "file"]
            hub.uploads[match[1]] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            hub.revisions[match[1], "main"] |= hub.uploads[match[1]]
            return self.reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{'0' * 40}", "commitOid": "0" * 40})
        if match := re.fullmatch(r"/api/models/(.+)/settings", path):
            hub.set_visibility(match[1], json.loads(body))
        return self.reply({})

    do_PUT = do_POST
