"""`run`: does what a recipe says, or repeats the steps in an output's manifest."""

from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gqa_convert.checkpoint.manifest import Manifest, Origin, Step, read_manifest
from gqa_convert.errors import RefusedError
from gqa_convert.options import Convert, Location, Run, Uptrain
from gqa_convert.pipeline.recipes import options_from, read_recipe
from gqa_convert.pipeline.reporting import check_report, reporting
from gqa_convert.pipeline.runner import make_model
from gqa_convert.planning.fingerprint import NOT_RECORDED
from gqa_convert.planning.origins import locate_data, locate_model
from gqa_convert.planning.planner import Role
from gqa_convert.results import Output

T = TypeVar("T")


def run(options: Run) -> Output:
    path = Path(options.recipe).expanduser()
    if not path.is_file():
        raise RefusedError(f"The recipe {path} is not a file.", "Give a YAML recipe or a manifest.")
    flags = {
        key: value
        for key, value in vars(options).items()
        if value and key not in ("recipe", "report")
    }
    manifest = read_manifest(path) if path.suffix.lower() == ".json" else None
    jobs = _steps(manifest, path, flags) if manifest else [read_recipe(path, flags)]
    if options.report:
        for job in jobs:
            check_report(options.report, job)
    for job in jobs[:1] if options.dry_run else jobs:
        role: Role = "recipe" if job is jobs[-1] else "step"
        result = reporting(partial(make_model, role=role, replayed=manifest), job)
    return result


def _steps(manifest: Manifest, path: Path, flags: dict[str, Any]) -> list[Convert | Uptrain]:
    """Each step but the last is kept as OUT.step1 and so on."""
    if "out" not in flags:
        raise RefusedError("A manifest holds no paths.", "Add --out.")
    jobs: list[Convert | Uptrain] = []
    for number, step in enumerate(manifest.steps, start=1):
        # Manifests come from strangers, so one must not be able to push or to write anywhere.
        if foreign := sorted(step.settings.keys() & NOT_RECORDED):
            raise RefusedError(
                f"{path} sets {', '.join(foreign)}, which no real manifest does.",
                "Get it again from its output, or write a YAML recipe.",
            )
        data = flags.get("data") or [_found(locate_data(one), one, "--data") for one in step.data]
        values = step.settings | flags | {"data": data}
        if jobs:
            values["model"] = jobs[-1].out
        elif "model" not in flags:
            origin = manifest.source
            source = _found(locate_model(origin), origin, "--model")
            values |= {"model": source.store.repo or source.store.folder, "revision": origin.commit}
        if number < len(manifest.steps):
            values["out"] = f"{flags['out']}.step{number}"
        if step.command == "uptrain":
            values["teacher"] = _teacher(step, manifest, bool(jobs), "dry_run" in flags)
            jobs.append(options_from(Uptrain, values, path))
        else:
            jobs.append(options_from(Convert, values, path))
    return jobs


def _teacher(step: Step, manifest: Manifest, inherited: bool, dry_run: bool) -> Location | None:
    """None leaves it to the manifest of the step before."""
    teacher = step.teacher
    if teacher is None or (inherited and teacher.identity == manifest.source.identity):
        return None
    if teacher.on_hub and dry_run:
        return teacher.name
    # A folder of the Hub's cache is the only way to name a teacher's commit.
    return _found(locate_model(teacher), teacher, "it back").fetched().store.folder


def _found(place: T | None, origin: Origin, remedy: str) -> T:
    if place is None:
        raise RefusedError(
            f"{origin.name} was a local input, and has moved or changed.", f"Give {remedy}."
        )
    return place
