"""The fit's default budget follows the device, and stays with the run that chose it."""

import shutil
from types import SimpleNamespace

import pytest
from emulated_gpu import emulated_gpus
from test_work import Interrupter
from tiny import edit_json, read_json, save_sparse_llama

import gqa_convert
from gqa_convert.options import Convert
from gqa_convert.planning import budgets, gpu_budget, resources
from gqa_convert.planning.planner import plan_convert

GIB = 2**30


@pytest.fixture(scope="module")
def llama_7b(tmp_path_factory):
    return save_sparse_llama(tmp_path_factory.mktemp("7b"))


@pytest.fixture
def planned(llama_7b, out, monkeypatch):
    def plan(memory=80 * GIB, disk=1000 * GIB, **options):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        with emulated_gpus(memory=memory):
            plan = plan_convert(Convert(llama_7b, out, kv_heads=8, **options))
            resources.require_space(plan)
            return plan, gpu_budget.seconds_per_token(plan, plan.merge)

    return plan


def test_normal_fills_most_of_ten_minutes_of_an_h100(planned):
    plan, seconds = planned()
    assert plan.summary["fit"] == {"tokens": 1_310_720, "epochs": 2, "batch_windows": 16}
    assert 300 < plan.merge.mixture.total * seconds < 450
    assert plan.needs.memory_bytes < 40 * GIB


@pytest.mark.parametrize("limit", [{"memory": 24 * GIB}, {"disk": 40 * GIB}])
def test_less_memory_or_disk_lowers_the_budget(limit, planned):
    assert 65_536 <= planned(**limit)[0].merge.mixture.total <= 327_680


def test_a_default_asks_for_no_more_text_or_disk_than_there_is(planned, text):
    fit = planned(data=[text])[0].merge
    available = len(fit.check.text.train_tokens(10**6))
    assert 0.8 * available < fit.mixture.text_tokens <= available
    least = planned(data=[text], calibration_tokens=8192)[0].needs.disk_bytes
    assert planned(data=[text], disk=least)[0].merge.mixture.total == 8192


@pytest.mark.parametrize("memory", [16 * GIB, 80 * GIB])
def test_each_effort_does_more_than_the_one_below(memory, planned):
    fits = [planned(memory, effort=one)[0].merge for one in ("quick", "normal", "thorough")]
    tokens, passes = [x.mixture.total for x in fits], [x.epochs for x in fits]
    assert tokens[0] < tokens[1] <= tokens[2] and passes[0] < passes[1] < passes[2]


def test_a_given_number_of_tokens_is_kept(planned):
    counts = planned(calibration_tokens=131_072)[0].summary["fit"]
    assert counts == {"tokens": 131_072, "epochs": 2, "batch_windows": 2}


def test_a_cpu_resumes_and_replays_with_the_counts_of_the_gpu(llama, text, out, monkeypatch):
    monkeypatch.setitem(budgets._BUDGETS, "normal", ((1024, 1),) * 2)
    monkeypatch.setattr(gpu_budget, "_TOKENS_PER_WIDTH", 64)
    monkeypatch.setattr(gpu_budget, "_FEWEST_STEPS", 4)
    options = {"kv_heads": 2, "data": [text]}
    with (
        emulated_gpus(),
        pytest.raises(KeyboardInterrupt),
        gqa_convert.listening(Interrupter("Fitting", 0.7)),
    ):
        gqa_convert.convert(llama, out, **options)
    options["device"] = "cpu"
    anew = gqa_convert.convert(llama, out, dry_run=True, restart=True, **options)
    assert anew.plan["fit"] == {"tokens": 1024, "epochs": 1, "batch_windows": 1}
    counts, manifest = {"tokens": 2048, "epochs": 3, "batch_windows": 4}, out / "gqa_convert.json"
    assert gqa_convert.convert(llama, out, **options).plan["fit"] == counts
    [step] = read_json(manifest)["steps"]
    assert (step["plan"]["fit"], step["tokens_learned"]) == (counts, 2048)
    again = {"out": out.with_name("again"), "dry_run": True}
    assert gqa_convert.run(manifest, **again).plan["fit"] == counts
    edit_json(manifest, steps=[step | {"plan": {"fit": counts | {"epochs": -1}}}])
    with pytest.raises(gqa_convert.RefusedError, match="no valid number for epochs"):
        gqa_convert.run(manifest, **again)
