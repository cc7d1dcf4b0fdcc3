"""Whether the token may push to a repo, asked before anything is made or sent."""

from typing import Any

from huggingface_hub import HfApi, errors, get_token

from gqa_convert.checkpoint.hub_calls import LOG_IN
from gqa_convert.errors import RefusedError

_LOG_IN = LOG_IN.format(verb="write to")

Account = dict[str, Any]


def signed_in(api: HfApi) -> Account:
    if not get_token():
        raise RefusedError("There is no Hub token.", _LOG_IN)
    account: Account = api.whoami(cache=True)  # the Hub limits this call more than any other
    grants = _grants(account)
    writes = grants is None or any("write" in permission for _, permission in grants)
    if _token(account).get("role") == "read" or not writes:
        raise RefusedError("The Hub token may only read.", _LOG_IN)
    return account


def require_can_create(account: Account, repo: str) -> None:
    orgs = [one["name"] for one in account.get("orgs", []) if one.get("roleInOrg") != "read"]
    owners, owner = [account["name"], *orgs], repo.partition("/")[0].lower()
    if owner not in map(str.lower, owners):
        raise RefusedError(
            f"The account {owners[0]} cannot create {repo}.", f"Push under {' or '.join(owners)}."
        )
    grants = _grants(account)
    if grants is not None and not any(
        scope in ("", owner) and permission.startswith("repo.") and permission.endswith(".write")
        for scope, permission in grants
    ):
        raise RefusedError(f"The Hub token's permissions do not let it create {repo}.", _LOG_IN)


def require_can_write(api: HfApi, repo: str) -> None:
    try:
        api.auth_check(repo, write=True)
    except errors.HfHubHTTPError as error:
        # The repo has just been read, so these come from a mirror that lacks the check.
        if error.response.status_code not in (404, 405):
            raise


def _token(account: Account) -> dict[str, Any]:
    return dict(account.get("auth", {}).get("accessToken", {}))


def _grants(account: Account) -> list[tuple[str, str]] | None:
    """A fine-grained token's permissions, each with the owner or repo that it is limited to."""
    if (fine := _token(account).get("fineGrained")) is None:
        return None
    return [("", permission) for permission in fine.get("global", [])] + [
        (scope["entity"].get("name", "").lower(), permission)
        for scope in fine.get("scoped", [])
        for permission in scope["permissions"]
    ]
