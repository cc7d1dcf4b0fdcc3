"""`push`: one atomic commit, private by default, checked before anything is sent."""

from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import validate_repo_id

from gqa_convert import progress
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.companions import CARD, read_card
from gqa_convert.checkpoint.hub_calls import call_hub
from gqa_convert.checkpoint.manifest import MANIFEST
from gqa_convert.checkpoint.source import Source, open_source
from gqa_convert.errors import RefusedError
from gqa_convert.hub.access import require_can_create, require_can_write, signed_in
from gqa_convert.hub.claims import manifest_to_publish, require_usable, unmeasured
from gqa_convert.hub.contents import files_to_push, model_files, stale_files
from gqa_convert.hub.remote import (
    COMMIT_TITLE,
    Files,
    Snapshot,
    commit_description,
    edited_on_hub,
    own_pull_requests,
    snapshot,
)
from gqa_convert.plan import PushPlan
from gqa_convert.results import Publication


@dataclass(frozen=True, kw_only=True)
class _Target:
    """The branch or pull request that the commit goes to."""

    head: Snapshot
    revision: str | None
    private: bool
    repo_exists: bool = True
    branch_exists: bool = True
    holds_this_model: bool = False
    pull_request: str | None = None  # its URL, if it is already open


def check_before_work(plan: PushPlan, sources: list[str], raw: bool, finished: bool) -> Publication:
    """Everything about a push that can be known before the model exists."""
    _require_other_repo(plan.repo, sources)
    if raw and not plan.allow_poor:
        raise unmeasured()
    weights, api = _weights(open_source(Path(plan.folder))) if finished else {}, HfApi()
    target = call_hub(lambda: _branch(api, plan, weights, in_passing=True), plan.repo, write=True)
    return Publication(
        repo=plan.repo, url=None, private=target.private, files=[], deleted=[], dry_run=True
    )


def push(plan: PushPlan, in_passing: bool = False) -> Publication:
    """`in_passing`: as the end of a job, whose --overwrite may have been meant only for OUT."""
    source = open_source(Path(plan.folder))
    manifest = manifest_to_publish(source)
    open_model(source)
    _require_other_repo(plan.repo, manifest.hub_sources)
    if not plan.allow_poor:
        require_usable(manifest)
    files, weights, api = files_to_push(source, manifest, plan.repo), _weights(source), HfApi()

    def attempt() -> Publication:
        # Looked at afresh each time: a commit may have landed although its answer was lost.
        target = _branch(api, plan, weights, in_passing)
        if plan.create_pr and target.repo_exists:
            target = _pull_request(api, plan, target, weights)
        changed, kept, stale = _changes(api, plan, target, files, in_passing)
        url = None if plan.dry_run else _commit(api, plan, target, changed, kept, stale)
        if kept:
            way = "Close the pull request" if target.pull_request else "Use `push --overwrite`"
            progress.note(f"Kept as edited on the Hub: {', '.join(kept)}. {way} to replace them.")
        return Publication(
            repo=plan.repo,
            url=url,
            private=target.private,
            files=sorted(files.keys() - kept),
            deleted=stale,
            dry_run=plan.dry_run,
        )

    return call_hub(attempt, plan.repo, write=True)


def _weights(source: Source) -> Files:
    return {name: source.store.folder / name for name in source.shards}


def _require_other_repo(repo: str, sources: list[str]) -> None:
    if repo.lower() in map(str.lower, sources):
        raise RefusedError(
            f"{repo} is the source, which is never changed.", "Push to another repo."
        )


def _branch(api: HfApi, plan: PushPlan, weights: Files, in_passing: bool) -> _Target:
    """The branch that the plan names, once it is clear that the push may change it."""
    name, revision = plan.repo, plan.revision
    try:
        validate_repo_id(name if "/" in name else "")
    except errors.HFValidationError:
        raise RefusedError(f"{name} is not a repo name.", "Give it as OWNER/NAME.") from None
    account = signed_in(api)
    try:
        info = api.model_info(name)
    except errors.GatedRepoError:
        raise
    except errors.RepositoryNotFoundError:
        require_can_create(account, name)
        return _Target(
            head=snapshot(api, name, None),
            revision=revision,
            private=not plan.public,
            repo_exists=False,
            branch_exists=revision is None,
        )
    if not info.private and not plan.public:
        raise RefusedError(f"{name} is public.", "Add --public to push to it.")
    branch_exists = True
    if revision is not None:
        try:
            info = api.model_info(name, revision=revision)
        except errors.RevisionNotFoundError:
            branch_exists = False
    if not (plan.create_pr and branch_exists):  # a pull request needs no right to write
        require_can_write(api, name)
    head = snapshot(api, name, info.sha)
    if not (same := head.holds_all(weights)):
        _require_replaceable(api, plan, head, in_passing)
    return _Target(
        head=head,
        revision=revision,
        private=bool(info.private),
        branch_exists=branch_exists,
        holds_this_model=same,
    )


def _require_replaceable(api: HfApi, plan: PushPlan, head: Snapshot, in_passing: bool) -> None:
    step = "Add --overwrite to replace it."
    if in_passing and MANIFEST not in head.files:
        step = "Leave out --push, then replace it with `gqa-convert push --overwrite`."
    elif plan.overwrite:
        return
    if model_files(head.files):
        raise RefusedError(f"{plan.repo} already holds a model.", step)
    if CARD in head.files:
        card = Path(api.hf_hub_download(plan.repo, CARD, revision=head.commit))
        # A repo made on the website starts with a card that is only metadata.
        if read_card(card)[1].strip():
            raise RefusedError(f"{plan.repo} already has a model card.", step)


def _pull_request(api: HfApi, plan: PushPlan, branch: _Target, weights: Files) -> _Target:
    """The pull request to go on with, best of all one with these weights; or else `branch`."""
    others = []
    for found in own_pull_requests(api, plan.repo, signed_in(api)["name"], plan.revision or "main"):
        head = snapshot(api, plan.repo, api.model_info(plan.repo, revision=found.git_reference).sha)
        target = replace(
            branch,
            head=head,
            revision=found.git_reference,
            holds_this_model=head.holds_all(weights),
            pull_request=found.url,
        )
        if target.holds_this_model:
            return target
        others.append(target)
    return others[0] if others and not branch.holds_this_model else branch


def _changes(
    api: HfApi, plan: PushPlan, target: _Target, files: Files, in_passing: bool
) -> tuple[Files, list[str], list[str]]:
    """The files to write, those to keep as they are on the Hub, and those to delete."""
    head, stale = target.head, stale_files(target.head.files, files)
    if not target.holds_this_model:
        guarded = target.pull_request and not plan.overwrite
        if guarded and (edited := edited_on_hub(api, head, [*files, *stale])):
            raise RefusedError(
                f"{target.pull_request} holds other weights, and edits to {', '.join(edited)}.",
                "Close that pull request, or add --overwrite to replace them.",
            )
        return files, [], stale
    changed = {name: one for name, one in files.items() if not head.holds(name, one)}
    # For a job or a pull request, --overwrite is there for OUT or for the model on the branch.
    if plan.overwrite and not in_passing and not target.pull_request:
        added = edited_on_hub(api, head, stale) if stale else []
        return changed, [], [name for name in stale if name not in added]
    kept = edited_on_hub(api, head, [*changed, *stale]) if changed else []
    return {name: one for name, one in changed.items() if name not in kept}, kept, []


def _commit(
    api: HfApi, plan: PushPlan, target: _Target, files: Files, kept: list[str], stale: list[str]
) -> str:
    """Returns the URL of the pull request or the repo."""
    if not target.repo_exists:
        # Without exist_ok: a repo that appeared since the check might be public.
        api.create_repo(plan.repo, private=target.private)
    if not target.branch_exists and plan.revision is not None:
        api.create_branch(plan.repo, branch=plan.revision, exist_ok=True)
    url = target.pull_request or f"{api.endpoint}/{plan.repo}"
    if not files and not stale:
        return url
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    commit = api.create_commit(
        plan.repo,
        [*additions, *map(CommitOperationDelete, stale)],
        commit_message=COMMIT_TITLE,
        commit_description=commit_description(kept),
        revision=target.revision,
        create_pr=plan.create_pr and not target.pull_request,
        # An edit made since we looked fails the commit, and the next try sees it.
        parent_commit=target.head.commit,
    )
    return commit.pr_url or url
