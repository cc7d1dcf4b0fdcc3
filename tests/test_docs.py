"""The docs, and the GitHub Action's last step."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from tiny import cli

from gqa_convert.cli.app import app
from gqa_convert.pipeline.recipes import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def test_generated_pages_are_current():
    for path, page in runpy.run_path(ROOT / "scripts" / "update_docs.py")["updated_pages"]():
        assert path.read_text() == page, "Run scripts/update_docs.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower().replace("`", ""))
            assert anchor in [one.replace(" ", "-").replace(".", "") for one in headings]
    for line in re.findall(r"(?m)^gqa-convert (.*)", "".join(blocks(page, "sh"))):
        name, *words = shlex.split(line, comments=True)
        assert typer.main.get_command(app).commands[name].make_context(name, words).params


def test_the_python_example_runs(llama, hub, tmp_path):
    [code] = blocks(ROOT / "docs" / "python.md", "python")
    code = code.replace("EleutherAI/pythia-160m", str(llama)).replace("your-name", "me")
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=hub.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("\n") == code.count("print(")


def test_the_recipe_example_is_valid(tmp_path):
    (tmp_path / "r.yaml").write_text(blocks(ROOT / "docs" / "pipelines.md", "yaml")[0])
    assert read_recipe(tmp_path / "r.yaml", {}).uptrain_tokens == 200_000


def test_version_and_families_print():
    assert re.fullmatch(r"gqa-convert \d+\.\d+\.\d+\n", cli("--version").stdout)
    assert "gpt_bigcode" in cli("families").stdout


@pytest.mark.parametrize(
    ("gate", "status", "word"), [("9", 0, "passed"), ("0", 3, "FAILED"), ("x", 2, "is wrong")]
)
def test_the_action_reports_and_passes_on_the_status(gate, status, word, llama, text, tmp_path):
    recipe = tmp_path / "a $(b); c.yaml"
    recipe.write_text(
        f"model: {llama}\nout: out\nkv_heads: 2\nmethod: mean\ndata: {text}\nmax_kl: {gate}"
    )
    files = {
        "RECIPE": recipe,
        "GITHUB_OUTPUT": tmp_path / "outputs",
        "GITHUB_STEP_SUMMARY": tmp_path / "summary",
    }
    run = subprocess.run(
        [sys.executable, ROOT / "scripts" / "action.py"], env=os.environ | files, check=False
    )
    assert run.returncode == status
    assert word in (tmp_path / "summary").read_text()
    outputs = {
        name: value
        for name, _, value in re.findall(
            r"(\w+)<<(\w+)\n(.*)\n\2\n", (tmp_path / "outputs").read_text()
        )
    }
    assert outputs.keys() == {"out", "verdict", "kl", "perplexity_ratio", "url"}
    assert bool(outputs["verdict"]) == (status != 2)
