"""`run`: does what a recipe says, or repeats the steps in an output's manifest."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gqa_convert import progress
from gqa_convert.checkpoint.manifest import Manifest, Origin, Step, read_manifest
from gqa_convert.data.files import find_data
from gqa_convert.errors import RefusedError
from gqa_convert.options import Convert, Location, Run, Uptrain
from gqa_convert.pipeline.recipes import options_from, read_recipe
from gqa_convert.pipeline.reporting import check_report, reporting
from gqa_convert.pipeline.runner import make_model
from gqa_convert.planning.fingerprint import NOT_RECORDED
from gqa_convert.planning.origins import is_same_data, locate_data, locate_model, location_of
from gqa_convert.planning.planner import Role
from gqa_convert.results import Output
from gqa_convert.validation import user_path


def run(options: Run) -> Output:
    path = user_path(options.recipe)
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
    corpora = _data_of_steps(manifest, flags.get("data", ()))
    for number, (step, data) in enumerate(zip(manifest.steps, corpora, strict=True), start=1):
        # Manifests come from strangers, so one must not be able to push or to write anywhere.
        if foreign := sorted(step.settings.keys() & NOT_RECORDED):
            raise RefusedError(
                f"{path} sets {', '.join(foreign)}, which no real manifest does.",
                "Get it again from its output, or write a YAML recipe.",
            )
        values = step.settings | flags | {"data": data}
        if jobs:
            values["model"] = jobs[-1].out
        elif "model" not in flags:
            origin = manifest.source
            source = _found(locate_model(origin), origin, "--model")
            values |= {"model": location_of(source), "revision": origin.commit}
        if number < len(manifest.steps):
            values["out"] = f"{flags['out']}.step{number}"
        if step.command == "uptrain":
            values["teacher"] = _teacher(step, manifest, bool(jobs), "dry_run" in flags)
            jobs.append(options_from(Uptrain, values, path))
        else:
            jobs.append(options_from(Convert, values, path))
    return jobs


def _data_of_steps(manifest: Manifest, given: Sequence[Location]) -> list[list[Location]]:
    """Gives each step the corpora that it had. `given` are known by content, in any order."""
    offered = {place: find_data(place) for place in given}

    def among_given(origin: Origin) -> Location | None:
        # A published manifest has no hashes, so there only the name is left to go by.
        found = [
            place
            for place, data in offered.items()
            if (is_same_data(data, origin) if origin.identity else data.name == origin.name)
        ]
        return found[0] if found and (origin.identity or len(found) == 1) else None

    places = {origin: among_given(origin) for step in manifest.steps for origin in step.data}
    if others := [str(place) for place in given if place not in places.values()]:
        if len({tuple(step.data) for step in manifest.steps}) > 1:
            names = ", ".join(origin.name for origin in places)
            raise RefusedError(
                f"The steps had different text, and none had {', '.join(others)}.",
                f"Give the text that they had ({names}), or run each step with its own --data.",
            )
        progress.note(
            f"The manifest does not know {', '.join(others)}, so the weights will differ."
        )
        return [list(given)] * len(manifest.steps)
    return [
        [_found(places[one] or locate_data(one), one, "--data") for one in step.data]
        for step in manifest.steps
    ]


def _teacher(step: Step, manifest: Manifest, inherited: bool, dry_run: bool) -> Location | None:
    """None leaves it to the manifest of the step before."""
    teacher = step.teacher
    if teacher is None or (inherited and teacher.identity == manifest.source.identity):
        return None
    if teacher.on_hub and dry_run:
        return teacher.name
    # A folder of the Hub's cache is the only way to name a teacher's commit.
    return _found(locate_model(teacher), teacher, "it back").fetched().store.folder


def _found[T](place: T | None, origin: Origin, remedy: str) -> T:
    if place is None:
        raise RefusedError(
            f"{origin.name} was a local input, and has moved or changed.", f"Give {remedy}."
        )
    return place
