"""A Hugging Face Hub on loopback, with as much of the API as the two clients use to download."""

import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
from pyarrow import parquet

API = re.compile(r"/api/(?:model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)(?:/(.*))?)?")
FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def dataset_files(**splits):
    """The files that push_to_hub would write: a Parquet file for each split, and a card."""
    files, paths, sizes = {}, [], []
    for split, rows in splits.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
        files[f"data/{split}-00000-of-00001.parquet"] = content.getvalue()
        paths.append({"split": split, "path": f"data/{split}-*"})
        sizes.append({"name": split, "num_bytes": 1000, "num_examples": len(rows)})
    card = {
        "configs": [{"config_name": "default", "data_files": paths}],
        "dataset_info": {"splits": sizes, "download_size": 1000, "dataset_size": 1000},
    }
    return files | {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.refusals, self.downloads = {}, {}, {}, []
        self.stale_commit = None

    def push(self, name, files, tag=None):
        """Moves main to a new commit that holds these files, and returns the commit."""
        commit = hashlib.sha1(f"{name}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(name, {}).update(dict.fromkeys(["main", commit, tag], commit))
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        match = API.fullmatch(url.path) or FILE.fullmatch(url.path)
        if not match or match[1] not in hub.refs:
            return self.refuse(404, "RepoNotFound")
        name, action, revision, path = (unquote(part or "") for part in match.groups())
        if not (commit := hub.refs[name].get(revision or "main")):
            return self.refuse(404, "RevisionNotFound")
        if action == "resolve":
            return self.send_file(name, commit, path)
        entries = listing(hub.commits[commit])
        if action == "paths-info":
            return self.send_json([entries[path] for path in form["paths"] if path in entries])
        if action == "tree":
            if path and path not in entries:
                return self.refuse(404, "EntryNotFound")
            prefix, is_recursive = path and f"{path}/", "recursive=true" in url.query.lower()
            inside = [key for key in entries if key.startswith(prefix)]
            shown = [key for key in inside if is_recursive or "/" not in key.removeprefix(prefix)]
            return self.send_json([entries[key] for key in shown])
        siblings = [{"rfilename": path} for path in hub.commits[commit]]
        return self.send_json({"id": name, "sha": hub.stale_commit or commit, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    def send_file(self, name, commit, path):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if name in hub.refusals:
            return self.refuse(*hub.refusals[name])
        if (content := hub.commits[commit].get(path)) is None:
            return self.send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(path)
        return self.send(200, content, headers | {"ETag": hashlib.sha1(content).hexdigest()})

    def refuse(self, status, code, message=""):
        self.send(status, b"", {"X-Error-Code": code, "X-Error-Message": message})

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def listing(files):
    folders = {path.rpartition("/")[0] for path in files} - {""}
    return {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders} | {
        path: {
            "type": "file",
            "path": path,
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }
        for path, data in files.items()
    }


@contextmanager
def mock_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
