"""Enough of the Hub's API, on 127.0.0.1, for the real client to push and download."""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopback"


@dataclass
class Repo:
    private: bool = True
    gated: bool = False
    branches: dict = field(default_factory=lambda: {"main": {}})

    def at(self, revision):
        by_commit = {commit_of(files): files for files in self.branches.values()}
        return (self.branches | by_commit).get(revision)


def commit_of(files):
    return hashlib.sha1(
        repr(sorted((k, hashlib.sha1(v).digest()) for k, v in files.items())).encode()
    ).hexdigest()


def oid_of(path, content):
    if path.endswith("tensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests, self.commits = {}, {}, [], 0
        self.faults = []  # (part of a path, a status or "drop" or "drop after"), each used once
        self.role = "write"
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.upper().startswith("HF_") and "proxy" not in k.lower()
        }
        self.env = kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, name, files, **options):
        self.repos[name] = Repo(branches={"main": dict(files)}, **options)

    def files(self, name, branch="main"):
        return self.repos[name].branches[branch]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        if self.silent:
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(raw), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(raw)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path, self.headers.get("Range")))
        fault = next((one for one in hub.faults if one[0] in path), None)
        self.silent = fault is not None and str(fault[1]).startswith("drop")
        if fault:
            hub.faults.remove(fault)
            if fault[1] != "drop after":
                return self.answer({"error": "injected"}, fault[1])
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = self.body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/whoami-v2":
            return self.answer(
                {"name": "me", "orgs": [], "auth": {"accessToken": {"role": hub.role}}}
            )
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            known = name in hub.repos
            hub.repos.setdefault(
                name,
                Repo(private=bool(asked.get("private") or asked.get("visibility") == "private")),
            )
            return self.answer({"url": f"{hub.url}/{name}"}, 409 if known else 200)
        found = re.fullmatch(
            r"(?:/api/(?:models|datasets)|/api|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+|paths-info)/([^/]+)(?:/(.*))?)?",
            path,
        )
        if not found or found[1] not in hub.repos:
            return self.answer({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        return self.in_repo(*found.groups())

    do_GET = do_HEAD = do_POST = do_PUT = route

    def in_repo(self, name, verb, revision, rest):
        hub, repo = self.server, self.server.repos[name]
        if verb == "info":
            objects = json.loads(self.body)["objects"]
            actions = [
                one | {"actions": {"upload": {"href": f"{hub.url}/blobs/{one['oid']}"}}}
                for one in objects
            ]
            return self.answer({"transfer": "basic", "objects": actions})
        if verb == "branch":
            repo.branches.setdefault(revision, dict(repo.branches["main"]))
            return self.answer({})
        files = repo.at(revision or "main")
        if files is None:
            return self.answer({"error": "no revision"}, 404, X_Error_Code="RevisionNotFound")
        if verb == "preupload":
            asked = [one["path"] for one in json.loads(self.body)["files"]]
            modes = [
                {
                    "path": p,
                    "uploadMode": "lfs" if p.endswith("tensors") else "regular",
                    "shouldIgnore": False,
                    "oid": oid_of(p, files[p]) if p in files else None,
                }
                for p in asked
            ]
            return self.answer({"files": modes})
        if verb == "commit":
            return self.commit(name, revision, dict(files))
        if verb in ("tree", "paths-info"):
            asked = unquote(self.body.decode()) if verb == "paths-info" else None
            entries = [
                {"type": "file", "path": p, "size": len(v), "oid": hashlib.sha1(v).hexdigest()}
                for p, v in files.items()
                if (p in asked if asked else p.startswith(rest or ""))
            ]
            return self.answer(entries)
        if verb == "resolve":
            return self.download(repo, files, rest)
        siblings = [{"rfilename": p, "size": len(v)} for p, v in files.items()]
        return self.answer(
            {"id": name, "sha": commit_of(files), "private": repo.private, "siblings": siblings}
        )

    def commit(self, name, branch, files):
        hub = self.server
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        pull = "create_pr" in self.path
        hub.repos[name].branches["refs/pr/1" if pull else branch] = files
        hub.commits += 1
        reply = {
            "commitUrl": f"{hub.url}/{name}/commit/{commit_of(files)}",
            "commitOid": commit_of(files),
        }
        return self.answer(
            reply | ({"pullRequestUrl": f"{hub.url}/{name}/discussions/1"} if pull else {})
        )

    def download(self, repo, files, path):
        commit = {"X_Repo_Commit": commit_of(files)}
        if repo.gated:
            return self.answer({"error": "gated"}, 403, X_Error_Code="GatedRepo")
        if path not in files:
            return self.answer({"error": "no file"}, 404, X_Error_Code="EntryNotFound", **commit)
        content, tag = files[path], f'"{hashlib.sha1(files[path]).hexdigest()}"'
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(
                content[int(wanted[1]) : int(wanted[2]) + 1], 206, ETag=tag, **commit
            )
        return self.answer(content, ETag=tag, **commit)
