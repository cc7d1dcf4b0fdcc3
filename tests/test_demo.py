import runpy
import sys
from pathlib import Path

from tiny import read_json, save_tiny

DEMO = Path(__file__).parents[1] / "scripts" / "demo.py"


def test_the_demo_compares_both_methods_with_the_source(tmp_path, monkeypatch, capsys):
    model = save_tiny(tmp_path / "tiny", "llama", max_position_embeddings=512)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(DEMO), str(model)])
    mean, fit = runpy.run_path(str(DEMO))["results"].values()
    assert fit.kl < mean.kl and f"{fit.perplexity:,.1f}" in capsys.readouterr().out
    made = [read_json(tmp_path / f"out/tiny-{x}/gqa_convert.json") for x in ("mean", "fit")]
    assert [one["cache_bytes_per_token"] for one in made] == [256, 256]
