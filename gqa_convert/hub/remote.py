"""What a repo holds now: its files' hashes, the edits made to them, and our pull requests."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from huggingface_hub import DiscussionCommit, DiscussionWithDetails, HfApi, RepoFile, errors
lazy from hf_xet import hash_files  # type: ignore[import-untyped]

from gqa_convert.checkpoint.companions import CARD
from gqa_convert.checkpoint.hashes import file_hashes

# Earlier pushes are found by this title, so it cannot change.
COMMIT_TITLE = "Add a grouped-query model made by gqa-convert"
_MERGED = re.compile(re.escape(COMMIT_TITLE) + r" \(#(\d+)\)")

Files = Mapping[str, Path | bytes]


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repo."""

    repo: str
    commit: str | None
    files: Mapping[str, RepoFile]

    def holds(self, name: str, content: Path | bytes) -> bool:
        if (there := self.files.get(name)) is None:
            return False
        kind, expected = _reported_hash(there)
        if isinstance(content, bytes):
            return kind != "xet" and _hash(content, kind) == expected
        status = content.stat()
        return status.st_size == there.size and (
            _file_hash(content, kind, status.st_ctime_ns) == expected
        )

    def holds_all(self, files: Files) -> bool:
        return bool(files) and all(self.holds(name, one) for name, one in files.items())

    def version(self, name: str) -> str | None:
        return self.files[name].blob_id if name in self.files else None


def snapshot(api: HfApi, repo: str, commit: str | None) -> Snapshot:
    listed = api.list_repo_tree(repo, recursive=True, revision=commit) if commit else []
    return Snapshot(repo, commit, {one.path: one for one in listed if isinstance(one, RepoFile)})


def commit_description(kept: Iterable[str]) -> str:
    """Names the edits that a push leaves in place, or the next would take them for its own."""
    lines = [f"- {name}" for name in kept]
    return "\n".join(["Kept as edited on the Hub:", *lines]) if lines else "No edits were kept."


def edited_on_hub(api: HfApi, now: Snapshot, names: Iterable[str]) -> list[str]:
    """Those of `names` that someone changed, added or deleted since a push last wrote them."""
    pushed, kept = _last_push(api, now.repo, now.commit)
    return sorted(
        name for name in names if name in kept or now.version(name) != pushed.version(name)
    )


def own_pull_requests(
    api: HfApi, repo: str, author: str, branch: str
) -> Iterator[DiscussionWithDetails]:
    """The open pull requests to `branch` that this account made by a push."""
    for found in api.get_repo_discussions(
        repo, author=author, discussion_type="pull_request", discussion_status="open"
    ):
        details = api.get_discussion_details(repo, found.num)
        commits = [one.summary for one in details.events if isinstance(one, DiscussionCommit)]
        target = (details.target_branch or "").removeprefix("refs/heads/")
        if target == branch and COMMIT_TITLE in (details.title, *commits):
            yield details


def _last_push(api: HfApi, repo: str, revision: str | None) -> tuple[Snapshot, list[str]]:
    """The repo as our last push left it, and the files there that the push did not write."""
    history = api.list_repo_commits(repo, revision=revision)
    ours = [one for one in history if one.title.startswith(COMMIT_TITLE)]
    if not ours:
        return snapshot(api, repo, None), []
    # A merge squashes our commit together with the edits of those who reviewed it.
    if (merged := _MERGED.fullmatch(ours[0].title)) and revision != f"refs/pr/{merged[1]}":
        try:
            return _last_push(api, repo, f"refs/pr/{merged[1]}")
        except errors.RevisionNotFoundError:
            return snapshot(api, repo, None), []
    pushed, message = snapshot(api, repo, ours[0].commit_id), ours[0].message
    kept = re.findall(r"(?m)^- (.+)$", message)
    # Pushes without a description kept an edited card, and did not say so.
    if not message.strip() and len(ours) > 1:
        first = snapshot(api, repo, ours[-1].commit_id)
        kept += [CARD] * (first.version(CARD) != pushed.version(CARD))
    return pushed, kept


def _reported_hash(file: RepoFile) -> tuple[str, str]:
    if file.lfs:
        return "lfs", file.lfs.sha256
    if file.xet_hash:  # all that a Xet V2 repo reports for a large file
        return "xet", file.xet_hash
    return "sha256" if len(file.blob_id) == 64 else "sha1", file.blob_id


@lru_cache(maxsize=1024)
def _file_hash(path: Path, kind: str, changed_at: int) -> str:
    """`changed_at` is only part of the key: a job asks before its work and on each try."""
    if kind == "xet":
        return str(hash_files([str(path)])[0].hash)
    # The SHA-256 of a measured model's weights is already known.
    return file_hashes([path])[0] if kind == "lfs" else _hash(path.read_bytes(), kind)


def _hash(content: bytes, kind: str) -> str:
    """LFS hashes a file's bytes. Git, which holds only small files, puts their count first."""
    if kind == "lfs":
        return hashlib.sha256(content).hexdigest()
    return hashlib.new(kind, b"blob %d\0" % len(content) + content).hexdigest()
