"""Every draft's row; trees, learning drafters and block drafters in a sweep; and what a lossy verifier loses."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM

import mtp
from environment import first_only, needs_mlx
from mtp.engine.generation import Generation
from mtp.model import DEMO
from mtp_experiments import cost_model, read_tokens, replay, run_sweep, summarize
from mtp_experiments.analysis.own_text import own_text_figures
from mtp_experiments.storage.columns import KEY

COUNTS = ["rounds", "drafted", "accepted", "survival", "conditional"]


@mtp.verifiers.declare(lossy=True)
def anything(drafts, target, random):
    return [*(draft.token for draft in drafts), random.draw(target(len(drafts)), len(drafts))]


@pytest.mark.parametrize(
    "settings",
    [
        *first_only(
            {"tree_nodes": [None, 5]},
            {"block_size": "auto", "temperature": 0.9, "verifier": "rejection", "tree_nodes": [None, 6]},
            {"drafter": ["suffix", "head+lookup"], "min_confidence": 0.3, "repetition_penalty": 1.2},
            {"batch_size": 2, "fresh_process": True},
        ),
        pytest.param({"backend": "mlx", "max_tokens": 6}, marks=[needs_mlx, pytest.mark.thorough], id="mlx"),
        pytest.param({"backend": "mlx", "max_tokens": 6, "temperature": 1}, marks=[needs_mlx, pytest.mark.thorough]),
    ],
    ids=str,
)
def test_rows_add_up_to_the_trials_and_the_entropy_is_transformers(quick, settings):
    trials = run_sweep(**quick | {"dtype": "float32", "sample": 2} | settings, tokens=True).query("drafted > 0")
    rows = read_tokens(quick["out"])
    totals = rows.groupby(KEY).accepted.agg(["size", "sum"]).join(trials.set_index(KEY), how="outer")
    assert totals["size"].equals(totals.drafted) and totals["sum"].equals(totals.accepted)
    assert rows.confidence.between(0, 1).all() and rows.judged[rows.accepted].all()
    theirs = AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32)
    for trial in trials.drop_duplicates("arm").itertuples():
        own = rows[(rows.arm == trial.arm) & (rows.prompt_index == trial.prompt_index) & rows.judged]
        with torch.no_grad():
            logits = theirs(torch.tensor([[*trial.prompt_ids, *trial.token_ids]])).logits[
                0, len(trial.prompt_ids) - 1 :
            ]
        wanted = torch.distributions.Categorical(logits=logits[own.position.tolist()])
        assert own.entropy.tolist() == pytest.approx(wanted.entropy().tolist(), abs=1e-3)
        probabilities = wanted.log_prob(torch.tensor(own.token_id.tolist())).exp()
        assert own.probability.tolist() == pytest.approx(probabilities.tolist(), abs=1e-3)
        kept = own[own.accepted]
        assert kept.token_id.tolist() == trial.token_ids[kept.position].tolist()
        assert kept.text.tolist() == [trial.pieces[at] for at in kept.position]


def test_recorded_trees_replay_under_fewer_nodes(quick):
    trials = run_sweep(**quick | {"sample": 2}, block_size=4, tree_nodes=[3, 7], record=3)
    live, largest = summarize(trials).query("drafts > 0"), trials[trials.tree_nodes != 3]
    assert live.arm.tolist() == [f"bfloat16, tree {nodes}, block 4" for nodes in (3, 7)] and live.drafts.tolist() == [
        3,
        7,
    ]
    assert replay(largest, tree_nodes=[3, 7])[COUNTS].to_dict("records") == live[COUNTS].to_dict("records")
    assert (live.acceptance_rate == live.accepted / live.drafted).all() and live.survival.map(len).tolist() == [3, 3]
    assert cost_model(largest).drafts.tolist() == [0, 7]
    with pytest.raises(mtp.MtpError, match="only block 4 can be replayed"):
        replay(trials, 3)


def test_a_block_drafter_is_recorded_and_calibrated_at_each_block_size(quick):
    trials = run_sweep(**quick | {"sample": 1}, head="demo-dflash", block_size=[2, 4], record=7)
    live = summarize(trials).query("drafts > 0")
    assert replay(trials)[COUNTS].to_dict("records") == live[COUNTS].to_dict("records")
    assert cost_model(trials).block_size.tolist() == [1, 2, 4] and trials.cost_block.notna().sum() == 2
    with pytest.raises(mtp.MtpError, match="not the first of those"):
        replay(trials, 3)


def test_a_learning_drafter_starts_each_arm_and_repeat_empty(quick):
    settings = quick | {"prompts": [{"prompt": "Explain: lists"}] * 2, "drafter": "suffix", "block_size": [3, 4]}
    trials = run_sweep(**settings, repeats=2, tokens=True, record=3)
    model = mtp.load(backend="cpu", threads=1)
    alone = [mtp.generate(model, "Explain: lists", drafter="suffix", block_size=4, max_tokens=12) for _ in range(2)]
    assert alone[0].accepted < alone[1].accepted and not summarize(trials).memory_lost.any()
    assert trials.query("block_size == 4").accepted.tolist() == [result.accepted for result in alone] * 2
    trials.query("repeat == 0 and prompt_index == 0").to_parquet(quick["out"] / "trials.parquet")
    assert summarize(run_sweep(**settings, repeats=2, tokens=True, record=3)).memory_lost.tolist() == [0, 1, 1]


@pytest.mark.parametrize("temperature", first_only(0, 1.0))
def test_accepting_everything_loses_in_kl_and_score_and_rejection_does_not(quick, temperature):
    settings = quick | {"sample": 12 if temperature else 3, "max_tokens": 48 if temperature else 30, "block_size": 8}
    plain = run_sweep(**settings | {"block_size": 1, "out": quick["out"] / "plain"})
    records = pd.DataFrame({"prompt": plain.prompt, "answer": plain.text})
    settings |= {"prompts": records, "temperature": temperature, "verifier": ["rejection", anything]}
    settings |= {"drafter": "head" if temperature else "lookup"}  # the demo's greedy head is too seldom wrong
    _, lossless, lossy = summarize(run_sweep(**settings, quality=True, score="exact")).to_dict("records")
    assert (lossless["lossy"], lossy["lossy"]) == (False, True) and "verifier anything, lossy, block 8" in lossy["arm"]
    assert lossless["kl"] == 0 and lossy["kl"] > 0.1
    if not temperature:
        assert (lossless["score"], lossless["score_change_ci"]) == (1, [0, 0]) and lossy["score_change"] <= -0.5


def test_an_expert_budget_is_marked_and_its_kl_is_from_the_unbudgeted_model(quick):
    model = mtp.load(backend="cpu", dtype=quick["dtype"], threads=1)
    least, every = model.shape.experts_per_token, model.shape.experts
    trials = run_sweep(**quick | {"sample": 1, "block_size": 4}, expert_budget=[None, least, every])
    _, free, tight, loose = summarize(trials).to_dict("records")
    assert tight["arm"].endswith(f"expert budget {least}, lossy, block 4") and not free["lossy"]
    assert (loose["kl"], loose["top1_agreement"], loose["identical"]) == (0, 1, 1)
    trial = trials[trials.expert_budget == least].iloc[0]
    generation = Generation(model, trial.prompt_ids, block_size=4, expert_budget=least, max_tokens=len(trial.token_ids))
    generation.record_logprobs(model.shape.vocabulary)
    answer = generation.run().token_ids
    ours = np.array([[logprob for _, logprob in sorted(each.top)] for each in generation.logprobs])
    own = log_softmax(model.logits([*trial.prompt_ids, *answer[:-1]])[-len(answer) :].astype(float), 1)
    assert 0 < tight["kl"] == pytest.approx((np.exp(own) * (own - ours)).sum(1).mean(), rel=1e-3)
    assert tight["top1_agreement"] == np.mean(own.argmax(1) == answer)


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_the_sampled_estimate_finds_a_planted_kl(share):
    rng = np.random.default_rng(0)
    target, drafter = rng.dirichlet(np.full(20, 2.0), (2, 20_000))
    arm = (1 - share) * target + share * drafter
    drawn = (np.arange(len(arm)), (arm.cumsum(1) < rng.random((len(arm), 1))).sum(1))
    notes = {"token_regret": 0 * target, "token_probability": target, "token_draft_probability": drafter}
    own = {name: pd.Series(np.split(values[drawn], 20)).to_numpy() for name, values in notes.items()}
    wanted = (arm * np.log(arm / target)).sum(1).mean()
    assert own_text_figures(own | {"prompt_index": np.arange(20), "token_budget_kl": np.full(20, None)})[
        "kl"
    ] == pytest.approx(wanted, rel=0.08)


def test_a_batched_arm_has_a_cost_model_whose_parts_add_up(quick):
    costs = cost_model(run_sweep(**quick, batch_size=2))
    assert costs.block_size.tolist() == [1, 2, 3] and costs.predicted_speedup.notna().all()
    parts = costs[[f"{phase}_ms" for phase in ("draft", "verify", "rollback", "other")]]
    assert parts.sum(axis=1).tolist() == pytest.approx((costs.cost * costs.round_ms[0]).tolist())
