"""Gemma 4's assistant: its drafts against transformers', and the commands that take it."""

import functools
import gc
import json
import weakref

import numpy as np
import pytest
import torch
import transformers

import gemma
import mtp
import tiny
from environment import BACKENDS, first_only, needs_mlx
from mtp.engine.generation import Generation, decode_round
from mtp.engine.prefixes import Prefixes

pytestmark = pytest.mark.filterwarnings("ignore:this model is a synthetic")
IDS = np.random.default_rng(2).integers(20, gemma.VOCABULARY, 3 * gemma.WINDOW).tolist()


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    root = tmp_path_factory.mktemp("assistants")
    return functools.cache(lambda kind: gemma.build_assistant(root / kind, kind))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A model whose assistant is often right, and often wrong."""
    from mtp.tools.synth.writing import write_stand_in

    folder, sizes = tmp_path_factory.mktemp("stand-in"), {"vocab_size": 4096, "hidden_size": 512}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4_text"} | gemma.KINDS["26b"][1] | sizes))
    flags = {"layers": 6, "experts": 8, "scheme": None, "layout": None, "acceptance": 0.74, "seed": 0}
    write_stand_in(folder / "m.gguf", config_path=folder, **flags, progress=lambda *_: None)
    return folder / "m.gguf"


def drafts(model, **options):
    options = {"block_size": 4, "max_tokens": 8, "ignore_eos": True} | options
    return mtp.generate(model, IDS[:5], **options).round_drafts


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "position"),
    first_only(("26b", "auto"), ("e2b", "position=next"), ("e4b", "position=last"), ("12b", "auto"), count=2),
)
def test_its_drafts_are_those_of_transformers_forward_pass(tiny_model, assistant, backend, kind, position):
    model = mtp.load(tiny_model(kind), head=assistant(kind), backend=backend, dtype="float32", head_wiring=position)
    theirs = transformers.Gemma4AssistantForCausalLM.from_pretrained(assistant(kind), dtype=torch.float32)
    oracle = functools.partial(gemma.oracle_drafts, tiny.oracle(tiny_model(kind)), theirs.requires_grad_(False))
    lag = int(position != "position=next")

    result = mtp.generate(model, IDS[:5], block_size=4, max_tokens=gemma.WINDOW + 2, ignore_eos=True)
    assert result.accepted == 0 and len(result.round_drafts) > gemma.WINDOW  # so each follows rejected rows
    for done, drafted in enumerate(result.round_drafts, 1):
        wanted = oracle(IDS[:5] + result.token_ids[:done], len(drafted), lag)
        assert drafted == [int(row.argmax()) for row in wanted]

    predictor, state = model.head_predictor(), model.target.new_state()
    predictor.read(IDS, [model.target.forward(model.ops.tokens(IDS[:-1]), state)._replace(state=state)])
    wanted = oracle(IDS, 3, lag)
    path = tuple(int(row.argmax()) for row in wanted)
    branches = predictor.branch([(), (7,), path[:1], (7, 8), path[:2]])[::2]
    for depth, row in enumerate(wanted):
        for tokens, logits in (branches[depth].logits(), predictor.copy().predict(path[:depth]).logits()):
            assert (tokens is None) == (kind[0] != "e")
            assert tokens is None or np.array_equal(tokens, np.flatnonzero(row > row.min()))
            np.testing.assert_allclose(logits, row if tokens is None else row[tokens], rtol=0, atol=1e-4)


def test_text_is_the_same_at_every_block_size_across_a_window_and_a_page(stand_in):
    model, prompt = mtp.load(stand_in, backend="cpu"), list(range(240))
    plain = mtp.generate(model, prompt, block_size=1, max_tokens=48).token_ids
    for options in ({"block_size": 2}, {"block_size": 3}, {"block_size": 12}, {"block_size": 4, "tree_nodes": 10}):
        result = mtp.generate(model, prompt, max_tokens=48, prefill_chunk=100, **options)
        assert result.token_ids == plain and 0 < result.accepted < result.drafted


def test_a_stand_in_accepts_about_as_asked_and_a_batch_drafts_as_each_does_alone(stand_in):
    model, prompts = mtp.load(stand_in, backend="cpu"), [[number] * (1 + number % 3) for number in range(24)]
    results = mtp.generate(model, prompts, block_size=3, max_tokens=20)
    assert sum(r.accepted for r in results) / sum(r.drafted for r in results) == pytest.approx(0.74, abs=0.12)
    assert results[5].round_drafts == mtp.generate(model, prompts[5], block_size=3, max_tokens=20).round_drafts


def test_a_reused_prefix_drafts_the_same_and_does_not_keep_its_sequence_alive(tiny_model, assistant):
    model, prefixes = mtp.load(tiny_model("e2b"), head=assistant("e2b"), backend="cpu"), Prefixes(2**30)

    def run(prompt):
        generation = Generation(model, prompt, block_size=3, max_tokens=6, ignore_eos=True)
        list(generation.prefill(prefixes, [16]))
        while not generation.done:
            decode_round([generation])
        return generation.result().round_drafts, generation.cached

    states, new_state = [], model.target.new_state
    model.target.new_state = lambda: states.append(weakref.ref(state := new_state())) or state
    run([*IDS[:20], 9, 9])
    gc.collect()
    assert states and not any(state() for state in states)
    drafted, cached = run(IDS)
    assert (
        cached >= 15 and drafted == mtp.generate(model, IDS, block_size=3, max_tokens=6, ignore_eos=True).round_drafts
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_sampling_draws_from_the_kept_clusters(tiny_model, assistant, backend):
    model = mtp.load(tiny_model("e2b"), head=assistant("e2b"), backend=backend)
    first, again = (drafts(model, temperature=1.0, seed=1) for _ in range(2))
    assert first == again != drafts(model)


def test_it_survives_convert_alone_and_beside_its_model(tiny_model, assistant, command):
    def drafted(model, head=None):
        return drafts(mtp.load(model, head=head, backend="cpu", dtype="float32"))

    model, wanted = tiny_model("26b"), drafted(tiny_model("26b"), assistant("26b"))
    for line in (
        (model, "m.gguf", "--head", assistant("26b")),
        ("m.gguf", "back", "--format", "mlx"),
        (assistant("26b"), "a.gguf"),
        ("a.gguf", "a", "--format", "mlx"),
        ("back", "sibling", "--dtype", "float16"),
        (assistant("e2b"), "clustered", "--format", "mlx"),
    ):
        assert command("mtp", "convert", *line).status == 0
    for pair in (["m.gguf"], ["back"], ["sibling"], (model, "a.gguf"), (model, "a")):
        assert drafted(*pair) == wanted
    assert drafted(tiny_model("e2b"), "clustered") == drafted(tiny_model("e2b"), assistant("e2b"))
    assert "clusters" in command("mtp", "convert", assistant("e2b"), "dense.gguf").err
    assert "--head" in command("mtp", "inspect", "a.gguf").error
    report = command("mtp", "inspect", "back", "--json").json
    assert (report["head_kind"], report["head_wiring"], report["sliding_layers"]) == ("assistant", "position=last", 2)


@pytest.mark.parametrize("target", ["m.gguf", "m"])
def test_a_conversion_that_fails_at_the_assistant_leaves_nothing(tiny_model, assistant, command, tmp_path, target):
    def broken(tensors):
        return tensors | {"post_projection.weight": tensors["post_projection.weight"] * torch.nan}

    head = tiny.rewritten(assistant("26b"), tmp_path / "head", tensors=broken)
    outcome = command("mtp", "convert", tiny_model("26b"), f"out/{target}", "--bits", 8, "--head", head)
    assert outcome.status == 2 and "NaN" in outcome.err and not any((tmp_path / "out").iterdir())


def test_the_probe_scores_both_positions(tiny_model, assistant, command):
    flags = ("--head", assistant("26b"), "--head-wiring", "position=next", "--probe", "--json")
    rows = command("mtp", "inspect", tiny_model("26b"), *flags).json["probe"]["wirings"]
    assert {(row["head_wiring"], row["loaded"]) for row in rows} == {("position=next", True), ("position=last", False)}
    assert rows[0]["overlap"] > rows[1]["overlap"]


def test_a_head_that_does_not_fit_is_refused(tiny_model, assistant, command, tmp_path):
    def repeated(tensors):
        return tensors | {"masked_embedding.token_ordering": tensors["masked_embedding.token_ordering"].clamp(max=99)}

    damaged = tiny.rewritten(assistant("e2b"), tmp_path / "damaged", tensors=repeated)
    for model, head, flags, named in (
        ("26b", assistant("e2b"), (), "global layers read 2 KV heads"),
        ("moe", assistant("26b"), (), "vocabulary"),
        ("26b", tiny_model("moe"), (), "no assistant"),
        ("26b", tiny_model("26b", layout="gguf"), (), "no assistant"),
        ("e2b", damaged, (), "each token's id once"),
        ("26b", assistant("26b"), ("--head-wiring", "pre-norm"), "position=last"),
        ("moe", tiny_model("moe"), ("--head-wiring", "position=next"), "no assistant"),
    ):
        assert named in command("mtp", "inspect", tiny_model(model), "--head", head, *flags).error
    assert "--kind" in command("mtp", "train-head", "--model", tiny_model("26b"), "--out", "head").error


@pytest.mark.thorough
def test_a_sweep_of_siblings_runs_and_diverge_finds_only_rounding(tiny_model, assistant, command, tmp_path):
    assert command("mtp", "convert", tiny_model("26b"), "m", "--format", "mlx", "--head", assistant("26b")).status == 0
    flags = ("--model", "m", "--derive-sibling", "--sample", 2, "--max-tokens", 24, "--backend", "cpu", "--json")
    arms = command("mtp-bench", *flags, "--block-size", 3, "--out", "run").json["arms"]
    assert {(arm["dtype"], arm["identical"]) for arm in arms} == {("bfloat16", 1), ("float16", 1)}
    assert command("mtp-bench", "diverge", "run", "--json").json


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_another_kind_of_head_can_be_trained_for_gemma(tiny_model, command, kind):
    flags = ("--kind", kind, "--steps", 2, "--minutes", 0.2, "--max-tokens", 16, "--batch", 8, "--threads", 1)
    assert command("mtp", "train-head", "--model", tiny_model("e2b"), "--out", "head", *flags, "--json").json
    model = mtp.load(tiny_model("e2b"), head="head", backend="cpu")
    drafted, plain = (mtp.generate(model, IDS, block_size=size, max_tokens=12, ignore_eos=True) for size in (3, 1))
    assert drafted.drafted and drafted.token_ids == plain.token_ids


@needs_mlx
@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["26b", "e2b"])
def test_mlx_vlm_drafts_the_same_from_what_convert_writes(tiny_model, assistant, command, tmp_path, kind):
    pytest.importorskip("mlx_vlm")
    import mlx.core as mx
    from mlx_vlm.speculative.drafters import load_drafter

    assert command("mtp", "convert", assistant(kind), "packed", "--bits", 8, "--group-size", 32).status == 0
    theirs, _ = load_drafter(str(tmp_path / "packed"))
    theirs.set_dtype(mx.float32)
    model = mtp.load(tiny_model(kind), head="packed", backend="cpu", dtype="float32")
    ids, predictor, state = IDS[: gemma.WINDOW - 1], model.head_predictor(), model.target.new_state()
    rows = model.target.forward(model.ops.tokens(ids[:-1]), state)._replace(state=state)
    predictor.read(ids, [rows])
    caches = [tuple(mx.array(x[None]) for x in model.ops.read_state(layer)) for layer in state.layers[-2:]]
    shared = dict(zip((gemma.SLIDING, gemma.GLOBAL), caches, strict=True))
    theirs.set_shared_kv(shared, len(ids) - 1)
    both = np.hstack([model.embed(ids[-1:]) * gemma.WIDTH**0.5, rows.normed[-1:]])
    _, wanted = theirs(mx.array(both[None]), shared, mx.array([[len(ids) - 2]]))
    tokens, logits = predictor.predict().logits()
    np.testing.assert_allclose(logits, np.array(wanted)[0, 0][slice(None) if tokens is None else tokens], atol=3e-4)
