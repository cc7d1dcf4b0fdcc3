"""Enough of the Hub's API, on 127.0.0.1, for the real client to push and download."""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "hf_loopback"
DATE = "2025-01-01T00:00:00.000Z"


@dataclass
class Commit:
    id: str
    title: str
    message: str
    files: dict


@dataclass
class Pull:
    title: str
    author: str
    base: str
    status: str = "open"


@dataclass
class Repo:
    private: bool = True
    gated: bool = False
    writable: bool = True
    branches: dict = field(default_factory=lambda: {"main": {}})
    logs: dict = field(default_factory=dict)  # each branch's commits, the newest first
    pulls: dict = field(default_factory=dict)

    def record(self, branch, title, message=""):
        log, files = self.logs.get(branch, []), dict(self.branches[branch])
        hashes = sorted((k, hashlib.sha1(v).digest()) for k, v in files.items())
        name = hashlib.sha1(repr((hashes, title, log and log[0].id)).encode()).hexdigest()
        self.logs[branch] = [Commit(name, title, message, files), *log]

    def log(self, revision):
        """The history up to a branch or a commit. What a test changed counts as a commit."""
        for branch, files in self.branches.items():
            if branch not in self.logs or self.logs[branch][0].files != files:
                self.record(branch, "Edit on the website")
        for log in self.logs.values():
            for place, commit in enumerate(log):
                if commit.id == revision:
                    return log[place:]
        return self.logs.get(revision)

    def fork(self, branch, start):
        self.logs[branch] = self.log(start)
        self.branches[branch] = dict(self.logs[branch][0].files)

    def merge(self, number):
        pull = self.pulls[number]
        self.branches[pull.base] = dict(self.log(f"refs/pr/{number}")[0].files)
        self.record(pull.base, f"{pull.title} (#{number})")
        pull.status = "merged"


def entry_of(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": oid_of(path, content)}
    if not path.endswith("tensors"):
        return entry
    lfs = {"oid": entry["oid"], "size": len(content), "pointerSize": 134}
    return entry | {"oid": oid_of("pointer", entry["oid"].encode()), "lfs": lfs}


def oid_of(path, content):
    if path.endswith("tensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests, self.commits = {}, {}, [], 0
        # Each is used once: part of a path, then "drop", "drop after", "hang", a function to call
        # first, or a status, which a body and headers may follow.
        self.faults = []
        self.role, self.permissions, self.orgs = "write", None, []
        self.closing = threading.Event()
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
        self.closing.set()
        self.shutdown()
        self.server_close()

    def serve_this_process(self, monkeypatch):
        """Point the client that is already imported here, which saves starting another Python."""
        from huggingface_hub import constants

        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": self.env["HF_HOME"] + "/hub",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)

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
            kind, body, headers = (*fault[1:], None, None)[:3]
            if kind == "hang":
                return hub.closing.wait()
            if callable(kind):
                kind()
            elif kind != "drop after":
                return self.answer(body or {"error": "injected"}, kind, **headers or {})
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = self.body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/whoami-v2":
            token = {"role": hub.role}
            if hub.permissions is not None:
                scoped = [
                    {"entity": {"name": k}, "permissions": v} for k, v in hub.permissions.items()
                ]
                token = {"role": "fineGrained", "fineGrained": {"global": [], "scoped": scoped}}
            return self.answer({"name": "me", "orgs": hub.orgs, "auth": {"accessToken": token}})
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
            r"(?:/api/(?:models|datasets)|/api|/datasets)?/([^/]+/[^/]+?)(?:\.git)?"
            r"(?:/(\w+|paths-info|auth-check)(?:/(refs/pr/\d+|[^/]+)(?:/(.*))?)?)?",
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
        if verb == "discussions":
            return self.discussions(name, repo, revision)
        proposing = "create_pr" in self.path or (revision or "").startswith("refs/pr/")
        if verb in ("auth-check", "branch", "commit") and not (repo.writable or proposing):
            return self.answer({"error": "You have read access but not write access"}, 403)
        if verb == "auth-check":
            return self.answer({})
        if verb == "branch":
            if revision not in repo.branches:
                repo.fork(revision, "main")
            return self.answer({})
        log = repo.log(revision or "main")
        if log is None:
            return self.answer({"error": "no revision"}, 404, X_Error_Code="RevisionNotFound")
        files = log[0].files
        if verb == "commits":
            common = {"authors": [{"user": "me"}], "date": DATE}
            return self.answer(
                [{"id": one.id, "title": one.title, "message": one.message} | common for one in log]
            )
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
            return self.commit(name, repo, revision)
        if verb in ("tree", "paths-info"):
            asked = unquote(self.body.decode()) if verb == "paths-info" else None
            entries = [
                entry_of(p, v)
                for p, v in files.items()
                if (p in asked if asked else p.startswith(rest or ""))
            ]
            return self.answer(entries)
        if verb == "resolve":
            return self.download(repo, log[0], rest)
        siblings = [{"rfilename": p, "size": len(v)} for p, v in files.items()]
        return self.answer(
            {"id": name, "sha": log[0].id, "private": repo.private, "siblings": siblings}
        )

    def discussions(self, name, repo, number):
        def described(number, pull):
            commits = [
                {
                    "id": one.id,
                    "type": "commit",
                    "createdAt": DATE,
                    "data": {"subject": one.title, "oid": one.id},
                }
                for one in repo.log(f"refs/pr/{number}")
                if one not in repo.log(pull.base)
            ]
            return {
                "num": number,
                "title": pull.title,
                "status": pull.status,
                "author": {"name": pull.author},
                "createdAt": DATE,
                "repo": {"name": name, "type": "model"},
                "isPullRequest": True,
                "changes": {"base": f"refs/heads/{pull.base}"},
                "filesWithConflicts": [],
                "events": commits,
            }

        if number:
            return self.answer(described(int(number), repo.pulls[int(number)]))
        asked = dict(parse_qsl(urlsplit(self.path).query))
        found = [
            described(number, pull)
            for number, pull in reversed(repo.pulls.items())
            if all(asked.get(key, own) == own for key, own in vars(pull).items())
        ]
        return self.answer({"count": len(found), "start": 0, "discussions": found})

    def commit(self, name, repo, branch):
        hub, reply = self.server, {}
        header, *lines = map(json.loads, self.body.splitlines())
        title, parent = header["value"]["summary"], header["value"].get("parentCommit")
        if "create_pr" in self.path:
            repo.pulls[number := len(repo.pulls) + 1] = Pull(title, "me", branch)
            repo.fork(f"refs/pr/{number}", parent or branch)
            branch = f"refs/pr/{number}"
            reply["pullRequestUrl"] = f"{hub.url}/{name}/discussions/{number}"
        elif parent not in (None, repo.log(branch)[0].id):
            return self.answer({"error": "A commit has happened since."}, 412)
        files = repo.branches[branch]
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        repo.record(branch, title, header["value"]["description"])
        hub.commits += 1
        made = repo.log(branch)[0].id
        return self.answer(
            reply | {"commitUrl": f"{hub.url}/{name}/commit/{made}", "commitOid": made}
        )

    def download(self, repo, head, path):
        files, commit = head.files, {"X_Repo_Commit": head.id}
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
