"""Runs a job and turns how it ended into output and an exit status."""

import errno
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout

from gqa_convert.cli import screen
from gqa_convert.errors import GateError, GqaError, first_line
from gqa_convert.progress import listening
from gqa_convert.report.describe import findings, next_step
from gqa_convert.results import Conversation, Result


class _InterruptedError(GqaError):
    exit_status = 130


def execute(job: Callable[[], Result], as_json: bool, debug: bool) -> int:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    error, listener = None, screen.listener(None if as_json else sys.stdout)
    try:
        # Libraries print too, and stdout belongs to the result.
        with redirect_stdout(sys.stderr), listening(listener):
            result: Result | None = job()
    except (Exception, KeyboardInterrupt) as raised:
        if debug:
            traceback.print_exc()
        error = _explained(raised)
        result = error.result
    finally:
        signal.signal(signal.SIGTERM, earlier)

    try:
        _print(result, error, as_json)
    except OSError as raised:
        screen.say(f"Error: The result could not be printed: {raised.strerror}.")
        error = error or _explained(raised)
    return error.exit_status if error else 0


def _print(result: Result | None, error: GqaError | None, as_json: bool) -> None:
    # Under a launcher every process ends here, and one result is enough.
    prints = os.environ.get("RANK", "0") == "0"
    # A conversation was shown as it went.
    shows = prints and not as_json and result is not None and not isinstance(result, Conversation)
    try:
        if prints and as_json:
            failure = {"error": error.cause, "next_step": error.next_step} if error else {}
            print(json.dumps((result.to_json() if result else {}) | failure, indent=2), flush=True)
        if shows:
            screen.show(findings(result))
    finally:
        if error is not None:
            screen.say(f"Error: {error.cause}\n{error.next_step}")
    if shows and (error is None or isinstance(error, GateError)):
        screen.show(next_step(result))


def _explained(error: BaseException) -> GqaError:
    again = "run the same command to continue"
    if isinstance(error, GqaError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return _InterruptedError("Interrupted.", f"Nothing is lost: {again}.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return GqaError("The disk is full.", f"Free some space, then {again}.")
    if isinstance(error, OSError) and error.filename:
        return GqaError(
            f"{error.filename}: {error.strerror}.", "Check that path and its permissions."
        )
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return GqaError("The device ran out of memory.", "Lower --context, or use a larger device.")
    cause = f"Unexpected {type(error).__name__}: {first_line(error)}."
    return GqaError(cause, "Add --debug to see where, and report it.")
