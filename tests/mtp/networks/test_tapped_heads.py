"""DFlash, DFlash 2, DSpark and EAGLE-3 heads: their drafts, and how they work with the rest of the engine."""

import numpy as np
import pytest

import mtp
import tiny
from environment import MOSTLY_CPU, needs_mlx
from mtp.engine.generation import Generation
from mtp.engine.prefixes import Prefixes
from mtp.speculation.drafters.head import HeadDrafter
from reference_tapped import REFERENCES, states_of
from tapped_heads import DRAFTS, KINDS, drafted

PROMPT = list(range(40, 53))


@pytest.fixture
def load(tiny_model, head_folder):
    def loaded(name, backend="cpu", dtype="float32", **options):
        return mtp.load(tiny_model("moe"), head=head_folder(name), backend=backend, dtype=dtype, threads=1, **options)

    return loaded


def generation(model, prompt=PROMPT, **options):
    return Generation(model, prompt, **{"block_size": DRAFTS + 1, "max_tokens": 10, "ignore_eos": True} | options)


@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_equal_the_references_and_need_the_right_taps(load, head_folder, trunk, kind, backend):
    model = load(kind, backend)
    text, rounds = drafted(model)
    reference, states = REFERENCES[kind](trunk, head_folder(kind)), states_of(trunk, text)
    assert [(at, reference.drafts(states, text[:at], DRAFTS)) for at, _ in rounds] == rounds
    moved = "+".join(str(tap + 1) for tap in model.head.layers)
    assert drafted(load(kind, backend, head_wiring=f"taps={moved}"), 12)[1][:4] != rounds[:4]


@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.parametrize("name", ["dflash-sliding", "dflash2", "dspark-rnn", "eagle3"])
def test_half_precision_keeps_its_type_and_nearly_the_logits(load, name, backend):
    def second_logits(dtype):
        run = generation(load(name, backend, dtype))
        list(run.prefill())
        predictor = run.drafter.predictor
        predictor.read([*PROMPT, run.token_ids[0]])
        ids, logits = predictor.predict([7]).logits()
        stored = predictor.ops.read_state(predictor.state.layers[-1])[0]
        return run.token_ids, dict(enumerate(logits) if ids is None else zip(ids, logits, strict=True)), stored

    (token, exact, _), (same_token, rounded, keys) = map(second_logits, ("float32", "float16"))
    errors = [abs(exact[each] - rounded[each]) for each in exact.keys() & rounded.keys()]
    assert token == same_token and 0 < np.median(errors) < 0.03 and np.array_equal(keys, keys.astype(np.float16))


@needs_mlx
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_drafts_that_are_sampled_on_mlxs_device_are_the_hosts(load, kind):
    sampling = {"temperature": 0.9, "top_k": 30, "presence_penalty": 0.3, "verifier": "rejection", "seed": 1}
    host, device = (generation(load(kind, backend), **sampling).run() for backend in ("cpu", "mlx"))
    assert (device.token_ids, device.round_drafts) == (host.token_ids, host.round_drafts)


@pytest.mark.parametrize("kind", KINDS)
def test_trees_batches_and_prefixes(load, kind):
    model = load(kind)
    plain, chain = generation(model, block_size=1).run(), generation(model).run()
    for drafter in ("head", "head+lookup"):
        assert generation(model, tree_nodes=6, drafter=drafter).run().token_ids == plain.token_ids
    tree = generation(model, tree_nodes=6).run()
    assert len(tree.round_drafts[0]) == 6 and tree.round_drafts[0][0] == chain.round_drafts[0][0]

    options = {"block_size": DRAFTS + 1, "max_tokens": 10, "ignore_eos": True}
    assert mtp.generate(model, [PROMPT[:4], PROMPT], batch_size=2, **options)[1].round_drafts == chain.round_drafts

    prefixes, first = Prefixes(2**24), generation(model, [*PROMPT[:9], 5, 6])
    list(first.prefill(prefixes, [8]))
    first.run()
    again = generation(model)
    list(again.prefill(prefixes))
    assert again.cached == 7 and again.run().round_drafts == chain.round_drafts


@pytest.mark.parametrize("kind", KINDS)
def test_a_sampled_draft_comes_with_the_references_distribution(load, head_folder, trunk, kind):
    seen = []

    def verify(drafts, target, random):
        seen.append(drafts)
        return mtp.verifiers.rejection(drafts, target, random)

    result = generation(load(kind), temperature=0.8, seed=1, verifier=verify).run()
    text, drafts = PROMPT + result.token_ids[:1], next(filter(None, seen))
    reference, tokens = REFERENCES[kind](trunk, head_folder(kind)), [draft.token for draft in drafts]
    states = states_of(trunk, text)
    for draft, logits in zip(drafts, reference.scores(states, text, tokens), strict=True):
        wanted = (logits / 0.8).softmax(-1).numpy()
        np.testing.assert_allclose(draft.distribution.at(reference.ids.numpy()), wanted, atol=1e-4, rtol=2e-3)
    if kind == "dspark":
        pairs = zip(reference.rows(states, text, DRAFTS), [text[-1], *tokens], strict=False)
        assert [d.confidence for d in drafts] == pytest.approx([reference.confidence(*p) for p in pairs], abs=1e-4)


@pytest.mark.parametrize(("name", "are_prefixes"), [("dflash", False), ("dflash-causal", True), ("eagle3", True)])
def test_a_head_says_whether_its_drafts_are_prefixes(load, name, are_prefixes):
    model = load(name)
    short, long = (generation(model, block_size=size, max_tokens=20).run().round_drafts[:12] for size in (2, 4))
    assert HeadDrafter(model).drafts_are_prefixes == are_prefixes == (short == [drafts[:1] for drafts in long])


def test_a_block_beyond_the_trained_one_runs_with_a_warning(load):
    with pytest.warns(mtp.MtpWarning, match="trained for --block-size 4"):
        assert len(generation(load("dspark"), block_size=6).run().round_drafts[0]) == 5


@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_drafts_stay_on_the_device_and_broken_ones_are_reported(
    load, tiny_model, head_folder, monkeypatch, tmp_path, kind, backend
):
    model = load(kind, backend)
    run, reads = generation(model), []
    list(run.prefill())
    for name in ("read_tokens", "read_floats"):
        original = getattr(model.ops, name)
        monkeypatch.setattr(model.ops, name, lambda x, read=original: reads.append(x) or read(x))
    assert run.run().rounds == len(reads)
    broken = tiny.rewritten(
        head_folder(kind), tmp_path / "head", lambda t: t | {"norm.weight": t["norm.weight"] * np.nan}
    )
    with pytest.raises(mtp.MtpError, match=r"head's logits are not finite: tensor mtp\.norm"):
        generation(mtp.load(tiny_model(), head=broken, backend=backend, dtype="float32")).run()
