"""Sweeps of our own server, really started, and of mocks of the others."""

import contextlib
import time

import pandas as pd
import pytest

from environment import as_flags, first_only
from mock_server import TOKENS, mock_server
from mtp import MtpWarning
from mtp_experiments import compare, plot_load, plot_progress, read_trials, run_sweep, summarize
from served import serving

pytestmark = pytest.mark.filterwarnings("ignore::mtp.MtpWarning")


@pytest.fixture
def remote(quick):
    return {"sample": 3, "max_tokens": TOKENS, "out": quick["out"]}


@pytest.mark.slow
def test_our_server_has_the_acceptance_of_the_same_arm_in_process(quick, monkeypatch):
    monkeypatch.setenv("MTP_BENCH_KEY_OURS", "secret")
    with serving("--backend", "cpu", "--threads", 1) as served:
        trials = run_sweep(**quick, model="demo", servers={"ours": served.url + "/v1"}, concurrency=[1, 3])
        assert served.metric("mtp_tokens_total", kind="cached") == 0
    arms = summarize(trials).set_index("arm")
    here, there, loaded = (
        arms.loc[f"{name}, block 3"] for name in ("bfloat16", "ours, concurrency 1", "ours, concurrency 3")
    )
    for key in ("tokens", "rounds", "drafted", "accepted", "survival", "conditional", "identical"):
        assert here[key] == there[key] == loaded[key], key
    assert (there.requests, loaded.requests) == (3, 9) and loaded.ttft_p50_ms > 0 and pd.isna(loaded.ttft_p90_ms)
    own = trials[trials.arm == loaded.name]
    assert loaded.total_tok_s == pytest.approx(9 * 12 / own.load_s.sum()) and set(own.companion_tokens) == {22}
    assert set(trials.rival.dropna()) == {"bfloat16, block 1", "bfloat16, block 3"}
    assert [len(axes.lines) for axes in plot_load(trials).axes] == [2] * 3


@pytest.mark.parametrize("dialect", ["llama.cpp", "ik_llama.cpp", "vllm", "sglang", "mlx-vlm", "mtplx", "openai"])
def test_each_dialects_counts_come_to_ours(remote, dialect):
    with mock_server(dialect) as plain, mock_server(dialect, 2) as drafting:
        by_request = dialect in ("ik_llama.cpp", "mtplx")
        servers = [f"x={plain.url}"] if by_request else [f"x@1={plain.url}", f"x@3={drafting.url}"]
        trials = run_sweep(**remote, servers=servers)
    base, arm = summarize(trials).to_dict("records")
    assert (arm["server_dialect"], arm["trials"], arm["tokens"], arm["identical"]) == (dialect, 3, 3 * TOKENS, 1)
    assert plain.requests[-1]["temperature"] == 0 and not base["remarks"] and arm["conditional"] == []
    assert (
        pd.isna(arm["server_tok_s"]) if dialect in ("sglang", "openai") else arm["server_tok_s"] == pytest.approx(100)
    )
    if dialect == "openai":
        assert trials.drafted.isna().all() and pd.isna(arm["acceptance_length"]) and "unchecked" in str(arm["remarks"])
        return
    assert [arm[key] for key in ("rounds", "drafting_rounds", "drafted", "accepted")] == [18, 15, 30, 21]
    assert arm["survival"] == ([] if dialect == "mlx-vlm" else [4 / 6, 3 / 6]) and not arm["remarks"]
    assert arm["acceptance_length"] == pytest.approx(13 / 6)


def test_a_depth_that_was_ignored_a_cached_prompt_and_a_short_answer_are_said(command, remote):
    with mock_server("llama.cpp", 2) as mock:
        mock.fault = lambda body: "cached"
        flags = as_flags(remote | {"server": f"x={mock.url}", "block_size": "2,3,5", "max_tokens": 20, "sample": 1})
        outcome = command("mtp-bench", *flags, "--ignore-eos")
    trials = read_trials(remote["out"]).set_index("block_size")
    assert outcome.status == 1 and trials.status.to_dict() == {1: "failed", 2: "failed", 3: "ok", 5: "ok"}
    assert "ignored block size 2: it drafted more than 1" in trials.reason[2] and "x@BLOCK=URL" in trials.reason[1]
    assert "partly cached" in outcome.err and "did not honour ignore_eos" in outcome.err


@pytest.mark.parametrize(
    ("fault", "words"),
    first_only(
        ("429", "answered 429: slow down, Bearer [the key]"),
        ("stalls", "no token for 0.5 s"),
        ("stops", "broke off"),
        ("nonsense", "no JSON object"),
        ("html", "not a stream of events"),
        ("words", "where a number belongs"),
        count=3,
    ),
)
def test_a_faulty_server_costs_only_its_own_trials_until_a_resume(command, remote, monkeypatch, fault, words):
    monkeypatch.setenv("MTP_BENCH_KEY_BAD_1", "sesame-4711")
    with mock_server("mtplx") as good, mock_server("mtplx") as bad:
        bad.fault = lambda body: fault if len(bad.requests) > 4 else None
        settings = remote | {"servers": {"good": good.url, "bad-1": bad.url}, "timeout": 0.5}
        trials = run_sweep(**settings)
        failed = trials[trials.status == "failed"]
        assert (set(failed.server), len(failed)) == ({"bad-1"}, 4) and words in failed.reason.iloc[0]
        assert (fault == "stalls") == ("not tried" in failed.reason.iloc[-1])
        assert not any(b"sesame" in path.read_bytes() for path in remote["out"].iterdir())
        assert "sesame" not in trials.to_csv() and "Authorization" not in good.requests[0]["headers"]
        with mock_server("mtplx") as moved:
            resumed = run_sweep(
                remote["out"] / "config.yaml", out=remote["out"], servers={"good": good.url, "bad-1": moved.url}
            )
    assert set(trials.started.dropna()) < set(resumed.started) and summarize(resumed).trials.tolist() == [3] * 4
    assert len(compare(resumed, resumed)) == 4


@pytest.mark.parametrize(("one_at_a_time", "most"), [(False, 2), (True, 1)])
def test_a_function_starts_and_stops_the_servers(remote, one_at_a_time, most):
    running, counts = set(), []

    @contextlib.contextmanager
    def start(name, block_size):
        if block_size == 4:
            raise OSError("no memory")
        with mock_server("vllm", block_size - 1) as mock:
            running.add(block_size)
            counts.append(len(running))
            yield mock.url
        running.remove(block_size)
        time.sleep(0.002)

    settings = remote | {"prompts": [{"turns": ["a", "b"]}], "servers": [{"name": "x"}], "block_size": [3, 4]}
    with pytest.warns(MtpWarning, match="did not start: OSError: no memory"):
        arms = summarize(run_sweep(**settings, start_server=start, one_server_at_a_time=one_at_a_time))
    assert (running, max(counts), arms.trials.tolist()) == (set(), most, [2, 2, 0])
    assert arms.timed_apart[1] == 2 * one_at_a_time


def test_a_server_without_a_plain_twin_has_acceptance_and_no_speedup(command, remote):
    with mock_server("sglang", 2) as mock:
        (arm,) = command("mtp-bench", *as_flags(remote), "--server", f"x@3={mock.url}", "--json").json["arms"]
    assert (arm["speedup"], arm["identical"], arm["acceptance_rate"]) == (None, None, 0.7)
    assert not plot_progress(read_trials(remote["out"])).axes[0].lines  # its chunks are not tokens


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("servers: {a: 'http://me:pw@127.0.0.1:1'}", "MTP_BENCH_KEY_NAME"),
        ("servers: {a: 'ftp://127.0.0.1'}", "give an address"),
        ("servers: [{name: a, command: ls}]", "unknown setting 'command'"),
        ("servers: [{name: a}]", "has no address"),
        ("servers: [a=127.0.0.1:1, a=127.0.0.1:2]", "one name"),
        ("servers: {a: {url: '127.0.0.1:1', against: b}}", "against no other"),
        ("servers: {a: '127.0.0.1:1'}\nkv_type: q8_0", "no request can carry kv_type"),
        ("servers: [a@3=127.0.0.1:1]\nblock_size: 4", "no server has an address"),
        ("concurrency: 2", "is for servers"),
    ],
)
def test_bad_servers_are_refused_before_any_request(command, tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    assert words in (error := command("mtp-bench", "c.yaml").error) and "pw" not in error.partition("yaml")[2]
