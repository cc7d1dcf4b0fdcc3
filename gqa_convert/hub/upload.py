"""`push`: one atomic commit, private by default, checked before anything is sent."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.companions import CARD, read_card
from gqa_convert.checkpoint.manifest import MANIFEST
from gqa_convert.checkpoint.source import open_source
from gqa_convert.errors import RefusedError
from gqa_convert.hub.claims import manifest_to_publish, require_usable, unmeasured
from gqa_convert.hub.contents import files_to_push, model_files, stale_files
from gqa_convert.hub.retry import LOG_IN, persisting
from gqa_convert.plan import PushPlan
from gqa_convert.results import Publication


@dataclass(frozen=True)
class _Repo:
    exists: bool
    private: bool
    files: list[str]
    has_branch: bool = True
    holds_this_model: bool = False


def check_before_work(plan: PushPlan, sources: list[str], raw: bool, finished: bool) -> Publication:
    """Everything about a push that can be known before the model exists."""
    _require_other_repo(plan.repo, sources)
    if raw and not plan.allow_poor:
        raise unmeasured()
    folder = Path(plan.folder).expanduser() if finished else None
    repo = persisting(lambda: _examine(HfApi(), plan, folder, in_passing=True))
    return Publication(
        repo=plan.repo, url=None, private=repo.private, files=[], deleted=[], dry_run=True
    )


def push(plan: PushPlan, in_passing: bool = False) -> Publication:
    """`in_passing`: as the end of a job, whose --overwrite may have been meant only for OUT."""
    source = open_source(Path(plan.folder))
    manifest = manifest_to_publish(source)
    open_model(source)
    _require_other_repo(plan.repo, manifest.hub_sources)
    if not plan.allow_poor:
        require_usable(manifest)
    files, api = files_to_push(source, manifest, plan.repo), HfApi()

    def attempt() -> Publication:
        # Looked at afresh each time: a commit may have landed although its answer was lost.
        repo = _examine(api, plan, source.store.folder, in_passing)
        sent, stale = dict(files), stale_files(repo.files, files)
        if repo.holds_this_model and not plan.overwrite:
            # The client sends only what differs. What was added or written on the Hub stays.
            stale = []
            if CARD in repo.files:
                del sent[CARD]
        url = f"{api.endpoint}/{plan.repo}"
        if not plan.dry_run:
            url = _commit(api, plan, repo, sent, stale) or url
        return Publication(
            repo=plan.repo,
            url=None if plan.dry_run else url,
            private=repo.private,
            files=sorted(sent),
            deleted=stale,
            dry_run=plan.dry_run,
        )

    return persisting(attempt)


def _require_other_repo(repo: str, sources: list[str]) -> None:
    if repo.lower() in map(str.lower, sources):
        raise RefusedError(
            f"{repo} is the source, which is never changed.", "Push to another repo."
        )


def _examine(api: HfApi, plan: PushPlan, folder: Path | None, in_passing: bool) -> _Repo:
    name = plan.repo
    try:
        validate_repo_id(name if "/" in name else "")
    except errors.HFValidationError:
        raise RefusedError(f"{name} is not a repo name.", "Give it as OWNER/NAME.") from None
    if not get_token():
        raise RefusedError("There is no Hub token.", LOG_IN)
    account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise RefusedError("The Hub token may only read.", LOG_IN)
    try:
        info = api.model_info(name)
    except errors.RepositoryNotFoundError:
        owners = [account["name"], *(one["name"] for one in account.get("orgs", []))]
        if name.partition("/")[0].lower() not in map(str.lower, owners):
            raise RefusedError(
                f"The account {owners[0]} cannot create {name}.",
                f"Push under {' or '.join(owners)}.",
            ) from None
        return _Repo(False, not plan.public, [], has_branch=plan.revision is None)
    if not info.private and not plan.public:
        raise RefusedError(f"{name} is public.", "Add --public to push to it.")
    has_branch = True
    if plan.revision is not None:
        try:
            info = api.model_info(name, revision=plan.revision)
        except errors.RevisionNotFoundError:
            has_branch = False
    files = [one.rfilename for one in info.siblings or []]

    def fetch(file: str) -> Path:
        return Path(api.hf_hub_download(name, file, revision=info.sha))

    ours = MANIFEST in files
    same = bool(
        folder
        and has_branch
        and ours
        and fetch(MANIFEST).read_bytes() == (folder / MANIFEST).read_bytes()
    )
    if not same and not (plan.overwrite and (ours or not in_passing)):
        step = "Add --overwrite to replace it."
        if in_passing and not ours:
            step = "Leave out --push, then replace it with `gqa-convert push --overwrite`."
        if model_files(files):
            raise RefusedError(f"{name} already holds a model.", step)
        # A repo made on the website starts with a card that is only metadata.
        if CARD in files and read_card(fetch(CARD))[1].strip():
            raise RefusedError(f"{name} already has a model card.", step)
    return _Repo(True, bool(info.private), files, has_branch, same)


def _commit(
    api: HfApi, plan: PushPlan, repo: _Repo, files: dict[str, Path | bytes], stale: list[str]
) -> str | None:
    if not repo.exists:
        # Without exist_ok: a repo that appeared since the check might be public.
        api.create_repo(plan.repo, private=repo.private)
    if not repo.has_branch and plan.revision is not None:
        api.create_branch(plan.repo, branch=plan.revision, exist_ok=True)
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    commit = api.create_commit(
        plan.repo,
        [*additions, *map(CommitOperationDelete, stale)],
        commit_message="Add a grouped-query model made by gqa-convert",
        revision=plan.revision,
        create_pr=plan.create_pr,
    )
    return commit.pr_url
