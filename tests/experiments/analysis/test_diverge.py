import functools

import pytest

import mtp
from environment import BACKENDS, as_flags
from mtp.engine import acceptors
from mtp.engine.generation import Generation
from mtp_experiments import diverge
from mtp_experiments.analysis.divergence import same_tokens
from mtp_runtime.state import State

pytestmark = pytest.mark.slow


@pytest.fixture
def tiny_sweep(short, tiny_model):
    """A random head is nearly always wrong, so nearly every round rolls back."""
    return {"prompts": short["prompts"], "model": tiny_model(), "max_tokens": 8, "backend": "cpu"}


def keep_every_row(recurrent):
    def commit(self, path):
        rows = path if isinstance(path, int) else len(path)
        taped, self.length, self.pending = self.pending, self.length + rows, 0
        for state, kind in zip(self.layers, self._recurrent, strict=True) if taped else ():
            kept = taped if kind == recurrent and any(self._recurrent) else rows
            state.commit(kept) if kind else state.truncate(state.length - taped + kept)

    return commit


@pytest.mark.parametrize("backend", BACKENDS)
def test_sound_speculation_is_no_bug(command, tiny_sweep, backend):
    rows = command("mtp-bench", "diverge", *as_flags(tiny_sweep | {"backend": backend}), "--json").json["prompts"]
    assert len(rows) == 2 and all(row["verdict"] != "bug" for row in rows)
    assert backend == "mlx" or all(row["first_layer"] is None for row in rows)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("recurrent", "layer", "part"), [(True, 0, "Gated DeltaNet"), (False, 3, "attention")])
def test_a_broken_rollback_is_a_bug_in_the_right_layer(tiny_sweep, monkeypatch, backend, recurrent, layer, part):
    monkeypatch.setattr(State, "commit", keep_every_row(recurrent))
    for row in diverge(**tiny_sweep | {"backend": backend}).prompts.itertuples():
        assert row.verdict == "bug" and f"layer {layer}'s {part}" in row.why


def test_a_verifier_that_accepts_anything_is_a_bug(command, tiny_sweep, monkeypatch):
    monkeypatch.setattr(acceptors, "matching", lambda drafts, choices, parents: [*drafts, choices[-1]])
    outcome = command("mtp-bench", "diverge", *as_flags(tiny_sweep))
    assert outcome.status == 1 and "not the one that its own logits choose" in outcome.out


def test_a_near_tie_between_siblings_is_rounding(tiny_sweep):
    settings = tiny_sweep | {"max_tokens": 300, "ignore_eos": True, "block_size": 1}
    found, model = diverge(**settings, derive_sibling=True).prompts, mtp.load(settings["model"], backend="cpu")
    assert found.verdict.tolist() == ["rounding"] * 2
    for row, prompt in zip(found.itertuples(), settings["prompts"].read_text().splitlines(), strict=True):
        result = mtp.generate(model, prompt, max_tokens=row.token + 1, ignore_eos=True, block_size=1)
        logits = model.logits(result.prompt_ids + result.token_ids[:-1])[-1]
        assert logits.argmax() == row.token_ids[0] and row.first_layer["layer"] == 0
        assert row.margins[0] == pytest.approx(logits.max() - logits[row.token_ids[1]], abs=1e-6)
        assert 0 <= sum(row.margins) < 0.05 or row.router_flips  # a near-tie between tokens, or between experts
    assert found.margins.map(sum).min() < 0.05


def test_an_error_that_builds_up_in_a_loop_is_no_bug(tiny_sweep, tiny_model):
    """A tied random model repeats one token, and its recurrent state then nearly cancels."""
    settings = tiny_sweep | {"model": tiny_model("dense"), "max_tokens": 300, "ignore_eos": True, "block_size": 1}
    assert "bug" not in diverge(**settings, derive_sibling=True).prompts.verdict.tolist()


def test_the_demos_siblings_differ_by_rounding_and_their_speed_splits(command, recorded):
    found = command("mtp-bench", "diverge", recorded, "--arms", "3,6", "--max-tokens", 64, "--json").json
    assert {row["verdict"] for row in found["prompts"]} <= {"same", "rounding"}
    assert all(row["router_flips"] < row["router_choices"] / 10 for row in found["prompts"])
    assert any(row["router_flips"] for row in found["prompts"])
    (split,) = found["siblings"]
    assert split["acceptance_ratio"] == pytest.approx(1, abs=0.05) and split["top1_agreement"] > 0.95


def test_following_a_models_own_text_has_its_own_rounds_and_another_text_has_more():
    model = mtp.load(backend="cpu")
    start = functools.partial(Generation, model, "Explain: sockets", max_tokens=25, ignore_eos=True)
    own = start().run()
    same, other = (same_tokens.follow(model.target, start(), ids) for ids in (own.token_ids, list(range(900, 925))))
    assert (same["length"], same["agreed"]) == (24 / own.rounds, 25) and own.rounds < 24
    assert other["length"] == 1 and other["agreed"] < 3


def test_a_difference_in_speed_splits_into_its_causes():
    first = {"length": 2, "rounds_per_s": 10, "agreed": 40, "tokens": 40}
    second = {"length": 3, "rounds_per_s": 8, "agreed": 30, "tokens": 40}
    found = same_tokens.split([[first, second]] * 3)
    names = ("acceptance_ratio", "kernels_ratio", "tok_s_ratio", "top1_agreement")
    assert [found[name] for name in names] == pytest.approx([1.5, 0.8, 1.2, 0.75])


def test_a_mixture_with_dense_layers_counts_only_real_routers(tiny_sweep, tiny_model):
    found = diverge(**tiny_sweep | {"model": tiny_model("qwen3_moe_mixed"), "drafter": "lookup"}).prompts
    both = diverge(**tiny_sweep | {"model": tiny_model("qwen3_moe"), "drafter": "lookup"}).prompts
    assert set(found.verdict) == {"same"} and (2 * found.router_choices).tolist() == both.router_choices.tolist()


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("", ("--arms", "1,9"), "from 1 to 4"),
        ("{block_size: 1, dtype: bf16}", (), "only plain decoding"),
        ("raw: [true, false]", ("--arms", "1,3"), "differ in raw"),
    ],
)
def test_arms_that_cannot_be_compared(command, tmp_path, text, flags, words):
    (tmp_path / "c.yaml").write_text(text)
    assert words in command("mtp-bench", "diverge", "c.yaml", *flags).error


def test_sampled_arms_are_studied_greedily(tiny_sweep):
    assert diverge(**tiny_sweep, temperature=[0, 1], presence_penalty=1).prompts.verdict.tolist() == ["same"] * 2
