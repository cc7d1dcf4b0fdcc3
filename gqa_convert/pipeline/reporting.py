"""`--report FILE.md`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gqa_convert.checkpoint.documents import atomically, require_creatable
from gqa_convert.errors import GqaError, RefusedError
from gqa_convert.options import Location
from gqa_convert.results import Result
from gqa_convert.validation import Options, user_path
lazy from gqa_convert.report.blocks import markdown
lazy from gqa_convert.report.describe import describe


def reporting[S: Options, R: Result](
    work: Callable[[S], R], options: S, suggests: bool = True
) -> R:
    """Do the work and write any report that was asked for, after a failed gate too.

    Without `suggests` there is no next command, as it would name inputs that are not files.
    """
    asked = getattr(options, "report", None)
    path = None if asked is None else check_report(asked, options)

    def finished[T: Result](result: T, *closing: str) -> T:
        if not suggests and result.next_command:
            result = replace(result, next_command=None)
        if path:
            _write(path, result, *closing)
        return result

    try:
        result = work(options)
    except GqaError as error:
        if error.result is not None:
            error.result = finished(error.result, error.cause)
        raise
    return finished(result)


def check_report(asked: Location, options: Options) -> Path:
    path = user_path(asked).resolve()
    if path.suffix.lower() != ".md" or path.is_dir():
        raise RefusedError(f"--report {path} is not a Markdown file.", "End its name with .md.")
    named = [getattr(options, key, None) for key in ("model", "out", "reference", "teacher")]
    named += [one for key in ("data", "eval_data", "task") for one in getattr(options, key, ())]
    for place in filter(None, named):
        if path.is_relative_to(user_path(place).resolve()):
            raise RefusedError(f"--report {path} would change {place}.", "Write it elsewhere.")
    require_creatable(path)
    return path


def _write(path: Path, result: Result, *closing: str) -> None:
    with atomically(path) as scratch:
        text = "## gqa-convert\n\n" + markdown(describe(result, *closing))
        scratch.write_text(text, encoding="utf-8")
