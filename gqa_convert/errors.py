"""The errors that a user can act on, each with its exit status."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gqa_convert.results import Result


class GqaError(Exception):
    """A job failed while running. `cause` says what happened and `next_step` what to do.

    `result` is the job's result where it got far enough to have one.
    """

    exit_status = 1

    def __init__(self, cause: str, next_step: str, result: Result | None = None) -> None:
        super().__init__(cause, next_step)
        self.result = result
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause} {self.next_step}"


class RefusedError(GqaError):
    """The request or its input cannot work."""

    exit_status = 2


class GateError(GqaError):
    """A model failed a quality gate. `result` is the full result all the same."""

    exit_status = 3


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".:") if lines else type(error).__name__
