"""Recorded routing, its figures, and caches replayed from it."""

import functools
import io
import itertools
import json

import numpy as np
import pandas as pd
import pytest

import mtp
import mtp_experiments as bench
from environment import needs_mlx
from mtp_experiments.analysis.expert_caches import hits
from mtp_experiments.storage.routing import Visits

COUNTS = {"hits": "expert_hits", "misses": "expert_misses", "bytes": "expert_bytes"}
COUNTS |= {"prefill_bytes": "prefill_expert_bytes"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The demo, loaded and streamed, plain and drafting with its head, which has experts too."""
    out = tmp_path_factory.mktemp("routing")
    settings = {"sample": 3, "max_tokens": 14, "backend": "cpu", "dtype": "bf16", "threads": 1, "prefill_chunk": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mtp_experiments.api.save_plots", lambda *_: None)
        bench.run_sweep(**settings, expert_cache=["none", 5], expert_lookahead=False, record_routing=True, out=out)
    return out


def check_replay(recorded, live):
    (slots,) = live.expert_slots.unique()
    caches = bench.analyze_routing(recorded, int(slots)).caches
    (found,) = caches[caches.policy == "lru"].to_dict("records")
    keys = list(COUNTS)[: 3 if live.batch_size.max() > 1 else 4]  # a trial counts only its own prefill
    assert {key: found[key] for key in keys} == {key: live[COUNTS[key]].sum() for key in keys}
    assert found["hits"] and found["misses"]


@pytest.mark.parametrize("block_size", [1, 3])
def test_a_loaded_models_recording_replays_a_streamed_ones_reads(run, block_size):
    trials = bench.read_trials(run).query("block_size == @block_size")
    check_replay(trials[trials.expert_cache.isna()], trials[trials.expert_cache.notna()])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"tree_nodes": 6, "block_size": 4},
        {"block_size": "auto", "temperature": 1},
        {"drafter": "lookup", "expert_cache": 3},
        {"drafter": "self"},
        {"expert_budget": 5},
        {"batch_size": 2},
        {"fresh_process": True, "file_cache": False},
        pytest.param({"backend": "mlx", "threads": None, "sample": 2}, marks=needs_mlx),
    ],
    ids=str,
)
def test_any_arms_replay_has_its_live_reads(quick, settings):
    trials = bench.run_sweep(**quick | {"expert_cache": 5} | settings, expert_lookahead=False, record_routing=True)
    for _, own in trials.groupby("arm"):
        check_replay(own, own)
    rows = bench.read_routing(trials).query("kept and position >= 0")
    for trial in trials.itertuples():
        own = rows[(rows.arm == trial.arm) & (rows.prompt_index == trial.prompt_index)]
        assert list(own.token_id) == list(trial.token_ids[:-1]) and list(own.position) == list(range(len(own)))


def test_the_rows_are_those_of_a_generation(run):
    trials = bench.read_trials(run).query("expert_cache.isna()")
    model, rows = mtp.load(backend="cpu", threads=1), bench.read_routing(trials)
    for trial in trials.itertuples():
        result = mtp.generate(model, trial.prompt_ids, block_size=trial.block_size, max_tokens=14, record_routing=True)
        own = rows[(rows.arm == trial.arm) & (rows.prompt_index == trial.prompt_index)]
        is_plain = trial.block_size == 1
        wanted = mtp.Routing.joined([result.prompt_routing] * is_plain + result.round_routing)
        assert mtp.Routing(np.stack(own.experts), np.stack(own.weights)) == wanted
        assert list(own.token_id[own.kept]) == result.prompt_ids * is_plain + result.token_ids[:-1]


def test_the_figures_are_those_of_plain_sets(run):
    trials = bench.read_trials(run).query("expert_cache.isna()")
    found, rows = bench.analyze_routing(trials), bench.read_routing(trials).query("position >= 0")
    plain, drafting = (rows[rows.arm == arm] for arm in found.rejected.arm)
    layers = [layer for _, own in plain.groupby("prompt_index") for layer in np.stack(own.experts, 1)]
    for size in (2, 3, 7):
        distinct = [len(np.unique(layer[at : at + size])) for layer in layers for at in range(len(layer) - size + 1)]
        shared = [np.isin(a, b).mean() for layer in layers for a, b in zip(layer, layer[size:], strict=False)]
        assert found.blocks.set_index("tokens").distinct_experts[size] == pytest.approx(np.mean(distinct))
        assert found.overlap.set_index("distance").overlap[size] == pytest.approx(np.mean(shared))
    assert found.layers.busiest[0] == pd.Series(np.stack(plain.experts)[:, 0].ravel()).value_counts().max() / len(plain)

    def count(some):
        rounds = some.groupby(["prompt_index", "round"])
        return sum(len(np.unique(layer)) for _, own in rounds for layer in np.stack(own.experts, 1))

    assert count(drafting) == trials.distinct_experts[trials.block_size > 1].sum()  # the kernels' own count
    assert list(found.rejected.rejected_share) == pytest.approx(
        [0, 1 - count(drafting[drafting.kept]) / count(drafting)]
    )


def visits_of(passes):
    counts = np.array(list(map(len, passes)))
    return Visits(0 * counts, counts, np.concatenate(passes), counts < 0)


def fewest_misses(passes, slots):
    """By trying everything that could be kept."""

    @functools.cache
    def onward(at, held):
        if at == len(passes):
            return 0
        wanted = frozenset(passes[at])
        choices = map(frozenset, itertools.combinations(held | wanted, min(slots, len(held | wanted))))
        return len(wanted - held) + min(onward(at + 1, kept) for kept in choices if wanted <= kept or kept <= wanted)

    return onward(0, frozenset())


@pytest.mark.parametrize("seed", range(10))
def test_the_optimal_policy_is(seed):
    chance = np.random.default_rng(seed)
    passes = [chance.permutation(7)[: chance.choice([1, 2, 2, 3, 5])].tolist() for _ in range(16)]
    lru, lfu, optimal = (~hits(visits_of(passes), [2, 3, 4])).sum(-1)
    assert optimal.tolist() == [fewest_misses(passes, slots) for slots in (2, 3, 4)]
    assert (optimal <= np.minimum(lru, lfu)).all()


def test_the_policies_on_single_requests():
    # The reference string of Silberschatz's Operating System Concepts: with three frames, 12 faults and 9.
    pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]
    assert (~hits(visits_of([[page] for page in pages]), [3])).sum(-1)[[0, 2], 0].tolist() == [12, 9]
    lru, lfu, _ = hits(visits_of([[0], [0], [1], [2], [0]]), [2])[:, 0, -1]
    assert lfu and not lru


def test_the_command(command, run):
    found = command("mtp-bench", "routing", run, "--expert-cache", "4, 1GB", "--json").json
    top_k, experts = found["experts_per_token"], found["experts"]
    assert top_k < found["distinct_experts"]["2"] < min(2 * top_k, found["distinct_experts"]["3"])
    assert {row["slots"] for row in found["caches"]} == {4, experts}
    assert "Experts of rejected drafts" in command("mtp-bench", "routing", run).out
    assert "at least" in command("mtp-bench", "routing", run, "--expert-cache", 1).error


@pytest.mark.slow
def test_the_plots(run):
    trials = bench.read_trials(run)
    for plot in (bench.plot_routing, bench.plot_expert_load, bench.plot_expert_caches):
        assert plot(trials).axes[0].has_data() and not plot(trials.assign(routing=None)).axes[0].has_data()


@pytest.mark.thorough
def test_the_report_has_it(command, run, tmp_path):
    command("mtp-bench", "report", run, "--out", tmp_path)
    assert "Expert caches, replayed" in (tmp_path / "report.md").read_text()
    assert len(pd.read_csv(tmp_path / "routing-caches.csv")) == len(bench.analyze_routing(run).caches)


def test_what_cannot_be_recorded_or_read_is_refused(quick, run, tiny_model):
    for settings, words in (({"model": tiny_model("dense")}, "dense model"), ({"repeats": 10_000}, "the limit is")):
        with pytest.raises(mtp.MtpError, match=words):
            bench.run_sweep(**quick | {"max_tokens": 1000} | settings, record_routing=True)
    trials = bench.read_trials(run)
    np.savez(newer := io.BytesIO(), format_version=2)
    for cell, words in ((None, "--record-routing"), (trials.routing[0][:99], "damaged"), (newer.getvalue(), "update")):
        with pytest.raises(mtp.MtpError, match=words):
            bench.analyze_routing(trials.assign(routing=[cell] * len(trials)))
    assert json.loads((run / "run.json").read_text())["identity"]["record_routing"]  # so no other run resumes it
