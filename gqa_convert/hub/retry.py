"""Repeats a call to the Hub while its faults may pass, and explains those that will not."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors

from gqa_convert import progress
from gqa_convert.checkpoint.stores import network_errors
from gqa_convert.errors import GqaError, RefusedError, first_line

RETRY_SECONDS = (1, 4, 15, 45)
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to the repo."

T = TypeVar("T")


def persisting(call: Callable[[], T]) -> T:
    waits, passing = iter(RETRY_SECONDS), network_errors()
    explained: tuple[type[Exception], ...] = (
        errors.HfHubHTTPError,
        RuntimeError,
        ValueError,
        PermissionError,
        *passing,
    )
    while True:
        try:
            return call()
        except errors.OfflineModeIsEnabled:
            raise RefusedError("The Hub client is offline.", "Unset HF_HUB_OFFLINE.") from None
        except explained as error:
            # The client wraps a failed file upload in a RuntimeError.
            cause = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error
            status = (
                cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            )
            if isinstance(cause, PermissionError):
                if cause.filename:
                    raise
                status = 403  # Xet's own refusal
            if status in (401, 403):
                reason = (
                    "does not accept the token"
                    if status == 401
                    else "forbids this token to write there"
                )
                raise RefusedError(f"The Hub {reason} ({status}).", LOG_IN) from error
            if not (isinstance(cause, passing) or (status or 0) >= 429):
                raise GqaError(
                    f"The Hub rejected the push: {first_line(cause)}.", "Check the repo."
                ) from error
            problem = f"The Hub answered {status}" if status else "The connection to the Hub failed"
            if (wait := next(waits, None)) is None:
                raise GqaError(
                    f"{problem}, {len(RETRY_SECONDS) + 1} times.", "Try again later."
                ) from error
            progress.note(f"{problem}; trying again in {wait} s.")
            time.sleep(wait)
