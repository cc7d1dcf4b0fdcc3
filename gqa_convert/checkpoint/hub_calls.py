"""Every call to the Hub: bounded in time, repeated while its fault may pass, and explained."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from huggingface_hub import errors, set_client_factory
from huggingface_hub.utils import hf_raise_for_status, httpx, parse_ratelimit_headers

from gqa_convert import progress
from gqa_convert.errors import GqaError, RefusedError, first_line
from gqa_convert.library_internals import hub_client_factory

RETRY_SECONDS = (1, 4, 15, 45)
RATE_LIMIT_SECONDS = (*RETRY_SECONDS, 120, 120)  # together they outlast the five-minute window
_CONNECT_RETRIES = 2
LONGEST_WAIT = 600
READ_TIMEOUT, WRITE_TIMEOUT = 30.0, 120.0  # seconds of silence, not the length of a transfer
_LONGEST_CONNECT = 86_400.0
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may {verb} the repo."

# A JSON error means that a proxy answered with a web page.
_NO_ANSWER = (httpx.TransportError, ConnectionError, TimeoutError, json.JSONDecodeError)
_FAULTS = (
    *_NO_ANSWER,
    httpx.HTTPError,
    errors.LocalEntryNotFoundError,
    errors.SafetensorsParsingError,
    PermissionError,
    RuntimeError,
    ValueError,
)
# 409 and 412: someone else was changing the repo at that moment.
_PASSING = (408, 409, 412, 429)


class HubUnavailableError(GqaError):
    """The Hub gave no answer, or one that says nothing about the request."""


class HubUnreachableError(HubUnavailableError):
    """The Hub gave no answer."""


class HubOfflineError(RefusedError):
    """HF_HUB_OFFLINE is set."""


class NoSuchRepoError(RefusedError):
    """The repo does not exist, or is hidden from this token."""


def call_hub[T](call: Callable[[], T], repo: str, *, write: bool = False, retry: bool = True) -> T:
    """Run `call`, which asks the Hub about `repo` and must be safe to repeat."""
    tries = 0
    while True:
        try:
            with _watched():
                return call()
        except _FAULTS as error:
            if isinstance(error, PermissionError) and error.filename:
                raise
            tries += 1
            cause = _underlying(error)
            failure = _explained(cause, repo, write)
            if not isinstance(failure, HubUnavailableError):
                raise failure from error
            # With no network, a mistyped folder looks like a Hub id and must not take a minute.
            offline = (
                isinstance(cause, httpx.ConnectError) and not write and tries > _CONNECT_RETRIES
            )
            wait = _wait(cause, tries) if retry and not offline else None
            if wait is not None and wait > LONGEST_WAIT:
                failure.next_step = f"Try again in {wait / 60:.0f} minutes."
            if wait is None or wait > LONGEST_WAIT:
                raise failure from error
            progress.note(f"{failure.cause} Trying again in {wait} s.")
            time.sleep(wait)


def _underlying(error: BaseException) -> BaseException:
    """The client wraps the Hub's answer in errors about the cache, the card or an upload."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, (errors.HfHubHTTPError, PermissionError, *_NO_ANSWER)):
            return cause
        cause = cause.__cause__
    return error


def _explained(cause: BaseException, repo: str, write: bool) -> GqaError:
    action = f"{'Pushing to' if write else 'Reading'} {repo}"
    log_in = LOG_IN.format(verb="write to" if write else "read")
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return HubOfflineError(
            f"{action} needs the Hub, but the client is offline.", "Unset HF_HUB_OFFLINE."
        )
    if isinstance(cause, _NO_ANSWER):
        what = "the answer is not JSON" if isinstance(cause, ValueError) else first_line(cause)
        return HubUnreachableError(
            f"{action}: the connection to the Hub failed ({what}).", "Check it, then run again."
        )
    if isinstance(cause, PermissionError):  # Xet's own refusal
        return RefusedError(f"{action} is forbidden: {first_line(cause)}.", log_in)
    if not isinstance(cause, errors.HfHubHTTPError):
        return GqaError(f"{action} failed: {first_line(cause)}.", "Check the repo, and run again.")

    status, reason = cause.response.status_code, _reason(cause)
    said = f" The Hub says: {reason}." if reason else ""
    if isinstance(cause, errors.GatedRepoError):
        return RefusedError(
            f"{repo} is gated.{said}", "Accept its terms on its Hub page, then run `hf auth login`."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return RefusedError(f"{repo} has no such revision.", "Check --revision.")
    if isinstance(cause, errors.RepositoryNotFoundError):
        return NoSuchRepoError(
            f"The Hub has no repo {repo} that you can see.",
            "Check the name; for a private repo, run `hf auth login`.",
        )
    if status in _PASSING or status >= 500:
        return HubUnavailableError(
            f"{action}: the Hub answered {status}.{said}", "Try again later."
        )
    if status == 401:
        return RefusedError(f"The Hub does not accept the token (401).{said}", log_in)
    refused = f"{action} was refused ({status}).{said}"
    if status == 403 and (not reason or "token" in reason.lower()):
        return RefusedError(refused, log_in)
    step = "Deal with that, then run again." if reason else "Check the repo's page on the Hub."
    return (RefusedError if status == 403 else GqaError)(refused, step)


def _reason(error: errors.HfHubHTTPError) -> str:
    """The Hub's own words. The client's message is no use: it guesses, and quotes signed URLs."""
    words = " ".join((error.server_message or "").split())
    return "" if words.startswith("<") else words[:600].rstrip(".")


def _wait(cause: BaseException, tries: int) -> int | None:
    """The seconds until the next try, or None if there have been enough."""
    answer = cause.response if isinstance(cause, errors.HfHubHTTPError) else None
    limited = answer is not None and answer.status_code == 429
    waits: tuple[int, ...] = RATE_LIMIT_SECONDS if limited else RETRY_SECONDS
    if tries > len(waits):
        return None
    if answer is not None:
        limit = parse_ratelimit_headers(answer.headers)
        if limited and limit and limit.remaining == 0:
            return int(limit.reset_in_seconds) + 1
        if (asked := answer.headers.get("Retry-After", "")).isdecimal():
            return int(asked) + 1
    return waits[tries - 1]


# The threads inside `call_hub`. The client's session is shared with the program that imports this
# package, so the hooks below change no call that works at other times.
_callers: list[int] = []
_installing = threading.Lock()


def install_hooks() -> None:
    """Also for libraries that call the Hub themselves, with retries of their own."""
    with _installing:
        # The factory, because the client makes a new session after a failed connection.
        if getattr(factory := hub_client_factory(), "func", None) is not _with_hooks:
            set_client_factory(partial(_with_hooks, factory))


@contextmanager
def _watched() -> Iterator[None]:
    install_hooks()
    _callers.append(caller := threading.get_ident())
    try:
        yield
    finally:
        _callers.remove(caller)


def _with_hooks(factory: Callable[[], Any]) -> Any:
    client = factory()
    client.event_hooks["request"] += [_set_timeout, _limit_connecting]
    client.event_hooks["response"].append(_raise_early)
    return client


def _set_timeout(request: Any) -> None:
    """Most of the client's calls have no timeout, and take none."""
    if _callers:
        limit = READ_TIMEOUT if request.method in ("GET", "HEAD") else WRITE_TIMEOUT
        given = request.extensions.get("timeout", {})
        phases = ("connect", "read", "write", "pool")
        request.extensions["timeout"] = {phase: given.get(phase) or limit for phase in phases}


def _limit_connecting(request: Any) -> None:
    """Behind a mirror, HF_HUB_ETAG_TIMEOUT may be years, which overflows the client's wait."""
    given = request.extensions.get("timeout", {})
    if (given.get("connect") or 0) > _LONGEST_CONNECT:
        given["connect"] = _LONGEST_CONNECT


def _raise_early(response: Any) -> None:
    """The client parses one as JSON whatever its status, and may repeat the other for ever."""
    mishandled = response.url.path.endswith(("/api/validate-yaml", "/api/repos/create"))
    if mishandled and response.is_error and threading.get_ident() in _callers:
        response.read()
        hf_raise_for_status(response)
