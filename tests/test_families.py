"""The contract that every family keeps under every method."""

import pytest
import torch
import transformers
from own_code_models import OWN_CODE_ROWS
from tiny import edit_json, load, logits, save_tiny, some_tokens, tensors
from tiny_models import ROWS
from torch.testing import assert_close
from transformers import AutoConfig

import gqa_convert
from gqa_convert.architectures.families import FAMILIES, GROUPED_BIGCODE
from gqa_convert.architectures.model import open_model
from gqa_convert.architectures.translate import read_attention, regrouped
from gqa_convert.architectures.unlisted import examine
from gqa_convert.checkpoint.source import open_source
from gqa_convert.runtime.activations import Batch, final_states, open_activation_store
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.solver.attention import KV_PARTS

CLOSE = {"atol": 3e-4, "rtol": 1e-3}
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
CPU = torch.device("cpu")
SHORT = {"context": 64, "calibration_tokens": 1024}


@pytest.fixture(scope="module", params=ROWS)
def source(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("family") / "source", request.param)


def fewer(source):
    """The largest count below the source's that a stock class can hold."""
    choices = gqa_convert.inspect(source).choices[1:]
    return next(one.kv_heads for one in choices if not one.needs_custom_code)


def with_equal_heads(source, kv_heads, folder):
    model = open_model(open_source(source))
    size = model.spec.kv_heads // kv_heads

    def equalised(layer):
        attention = read_attention(model.checkpoint, model.spec, layer)
        parts = {
            n: p[::size].repeat_interleave(size, 0)
            for n, p in attention.parts.items()
            if n in KV_PARTS
        }
        return attention.updated(parts)

    folder.mkdir()
    model.save(
        regrouped(model.checkpoint, model.spec, model.spec.attention, equalised), folder, 10**9
    )
    return folder


def assert_decodes(folder, kv_heads):
    model, tokens = load(folder), some_tokens(2, 20)
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    mask = torch.ones_like(tokens)
    mask[1, :5] = 0
    made = model.generate(tokens, attention_mask=mask, **options)
    cache = next(value for value in made.values() if hasattr(value, "layers"))
    if getattr(model.config, "new_decoder_architecture", False) and VERSION < (5, 25):
        assert "use 5.25 or later" in str(gqa_convert.inspect(folder).notes)
    else:
        assert {layer.keys.shape[1] for layer in cache.layers} == {kv_heads}
    for row, padding in enumerate((0, 5)):
        whole = model(made.sequences[row : row + 1, padding:-1]).logits[0, -3:]
        assert_close(torch.stack(made.logits)[:, row], whole, **CLOSE)


def test_keeping_every_head_is_the_identity(source, out):
    gqa_convert.convert(source, out, kv_heads=4, method="random")
    assert_close(logits(out), logits(source), **CLOSE)
    assert gqa_convert.verify(out, reference=source).first_different_layer is None


@pytest.mark.parametrize("method", ["mean", "first", "fit"])
def test_equal_heads_merge_without_loss(source, method, text, out, tmp_path):
    count = fewer(source)
    equal = with_equal_heads(source, count, tmp_path / "equal")
    gqa_convert.convert(equal, out, kv_heads=count, method=method, data=[text], **SHORT)
    assert_close(logits(out), logits(equal), atol=3e-3 if method == "fit" else 3e-4, rtol=1e-3)


def test_every_method_decodes_and_fit_is_best(source, text, tmp_path):
    count, kl = fewer(source), {}
    for method in ("random", "mean", "fit"):
        out = tmp_path / method
        result = gqa_convert.convert(
            source, out, kv_heads=count, method=method, data=[text], max_kl=1e9, **SHORT
        )
        kl[method] = result.quality.kl
        assert_decodes(out, count)
    assert kl["fit"] < 0.8 * min(kl["mean"], kl["random"])
    before, after = tensors(source), tensors(out)
    assert all(torch.equal(after[name], one) for name, one in before.items() if "vision" in name)
    trained = gqa_convert.uptrain(out, tmp_path / "trained", tokens=3072, data=[text], context=64)
    assert trained.training.held_out_after < trained.training.held_out_before


@pytest.mark.parametrize("train", ["attention", "all"])
def test_uptraining_improves_it(source, train, text, out):
    options = {"data": [text], "context": 64, "uptrain_tokens": 1500, "train": train}
    result = gqa_convert.convert(source, out, kv_heads=fewer(source), method="mean", **options)
    assert result.training.held_out_after < result.training.held_out_before
    assert result.quality.kl == pytest.approx(result.training.held_out_after, rel=1e-2)
    load(out)


def test_the_runner_gives_the_whole_models_logits(source, tmp_path):
    network = LazyModel(open_model(open_source(source)).as_saved, CPU)
    with open_activation_store(tmp_path, CPU) as store:
        hidden = final_states(network, [Batch(some_tokens(2, 24))], store, lambda _: None)[0]
    assert all(weight.is_meta for weight in network.module.parameters())
    with network.loaded(OUTER):
        assert_close(network.logits(hidden.flatten(0, 1)), logits(source).flatten(0, 1), **CLOSE)


def test_every_listed_family_has_a_row():
    listed = {one.model_type for one in gqa_convert.list_families().families}
    assert listed <= {row.partition("/")[0] for row in ROWS} | {row for row, _ in OWN_CODE_ROWS}


# The experiment does not know these families' tensor names, or cannot see past their clipping or
# their LayerNorms on q and k.
_BY_NAME_ONLY = ("falcon", "gpt_bigcode", "olmo", "stablelm/normed", "phi/normed", "cohere/normed")


@pytest.mark.parametrize(
    "row",
    [
        r
        for r in ROWS
        if r.split("/")[0] in FAMILIES and r not in _BY_NAME_ONLY and "falcon" not in r
    ],
)
def test_records_agree_with_experiment(row, tmp_path):
    model = open_model(open_source(save_tiny(tmp_path / "source", row)))
    found, record = examine(model.checkpoint.config), model.spec.family
    for name in ("rotary", "rotary_share", "join", "norm", "output", "fused", "ordered"):
        assert getattr(found, name) == getattr(record, name), name


@pytest.mark.parametrize(
    "family",
    [one for name, one in FAMILIES.items() if name != GROUPED_BIGCODE],
    ids=lambda one: one.model_type,
)
def test_defaults_are_those_of_transformers(family):
    stock = AutoConfig.for_model(family.model_type)
    assert {key: getattr(stock, key) for key in family.defaults} == family.defaults
    assert stock.tie_word_embeddings == family.defaults.get("tie_word_embeddings", False)


@pytest.mark.parametrize("row", ["gpt2", "opt"])
def test_custom_code_is_opt_in_and_exact(row, text, out, tmp_path):
    equal = with_equal_heads(save_tiny(tmp_path / "source", row), 2, tmp_path / "equal")
    with pytest.raises(gqa_convert.RefusedError, match="--custom-code"):
        gqa_convert.convert(tmp_path / "source", out, kv_heads=2, method="mean")
    gqa_convert.convert(
        equal, out, kv_heads=2, custom_code=True, data=[text], uptrain_tokens=256, **SHORT
    )
    assert_close(logits(out), logits(equal), atol=3e-3, rtol=1e-3)
    assert_decodes(out, 2)

    (out / "modeling_gpt_bigcode_gqa.py").write_text("raise SystemExit('the checkpoint ran')")
    assert gqa_convert.verify(out).ok
    assert gqa_convert.evaluate(out, reference=equal, data=[text]).kl < 1e-5


@pytest.mark.parametrize(
    ("row", "changes", "why"),
    [
        ("llama", {"model_type": "bert"}, "no cache to shrink"),
        ("llama", {"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ("llama", {"model_type": "deepseek_v2", "kv_lora_rank": 8}, "latent attention"),
        ("llama", {"model_type": "bloom"}, "no num_key_value_heads"),
        ("llama", {"model_type": "made_up"}, "no causal language model"),
        ("llama", {"model_type": "diffllama"}, "extra tensor"),
        ("codegen", {"auto_map": {"AutoModel": "own.Own"}}, "own modelling code"),
        ("opt", {"do_layer_norm_before": False}, "opt-350m"),
    ],
)
def test_unsupported_types_are_refused_with_the_reason(row, changes, why, tmp_path):
    edit_json(save_tiny(tmp_path / "source", row) / "config.json", **changes)
    with pytest.raises(gqa_convert.RefusedError, match=why):
        gqa_convert.inspect(tmp_path / "source")
