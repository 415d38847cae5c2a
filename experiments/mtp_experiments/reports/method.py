"""A paragraph that says how a run was made, from what it recorded."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import pandas as pd

from mtp.settings import SAMPLING

from ..analysis.costs import busy_cores
from . import notes
from .findings import Findings


def _listed(words: Any, joint: str = "and") -> str:
    *most, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(most)} {joint} {last}" if most else last


def _values(column: pd.Series, joint: str = "and") -> str:
    return _listed((f"{v:g}" if isinstance(v, float) else str(v) for v in sorted(column.dropna().unique())), joint)


def _source(name: str) -> str:
    """A hub id whole, and a path without the folders of one machine."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _engines(trials: pd.DataFrame) -> Iterator[str]:
    if len(here := trials[trials.server.isna()]):
        models = (
            _source(row.original) + (f" (commit {row.model_commit[:8]})" if isinstance(row.model_commit, str) else "")
            for row in here.drop_duplicates("original").itertuples()
        )
        threads = f" with {_values(here.threads, 'or')} thread{'s' * bool((here.threads > 1).any())}"
        yield (
            f"We ran {_listed(models)} in {_values(here.dtype)} with mtp-bench {_values(here.mtp_bench_version)}, "
            f"on its {_values(here.backend)} back end ({_values(here.simd)}){threads * bool(here.threads.count())}."
        )
        yield f"The machine was {_values(here.machine) or 'not recorded'}."
        if (here.kv_type != "auto").any():
            yield f"The KV cache's types were {_values(here.kv_type_used)} (keys/values)."
    if len(served := trials[trials.server.notna()].drop_duplicates("server")):
        facts = served[["server_dialect", "server_version", "server_note"]].agg(lambda f: "; ".join(f.dropna()), axis=1)
        servers = _listed(f"{name} ({known})" for name, known in zip(served.server, facts, strict=True))
        yield f"We sent streamed requests to {servers}, and timed them on the client."
        if (trials.concurrency > 1).any():
            yield f"Requests went in bursts of {_values(trials.concurrency, 'or')}."


def _workload(found: Findings, trials: pd.DataFrame) -> Iterator[str]:
    sets = _listed(_source(s) if isinstance(s, str) else "the bundled, model-written set" for s in trials.prompts)
    repeats, turns = trials.repeat.nunique(), trials.turn.nunique()
    limit = f", with up to {_values(trials.max_tokens, 'or')} new tokens" * bool(trials.max_tokens.count())
    yield (
        f"Each arm answered {found.prompts} prompt{'s' * (found.prompts > 1)} from {sets}"
        f"{f' (up to {turns} turns each)' * (turns > 1)} {f'{repeats} times' if repeats > 1 else 'once'}{limit}"
        f"{', going on past stop tokens' * bool(trials.ignore_eos.any())}."
    )
    if trials.context_length.count():
        yield f"Prompts were cut or padded to {_values(trials.context_length.astype(float), 'or')} tokens."
    changed = [key for key, setting in SAMPLING.items() if (trials[key] != setting.default).any()]
    settings = _listed(f"{key.replace('_', ' ')} {_values(trials[key], 'or')}" for key in changed)
    if trials.temperature.any():
        yield f"Sampling used {settings}, and each prompt had the same seed in every arm."
    else:
        yield "Decoding was greedy" + f", with {settings}" * bool(changed) + "."
    if (trials.batch_size > 1).any():
        yield f"Sequences were decoded in batches of {_values(trials.batch_size, 'or')}."


def _drafting(trials: pd.DataFrame) -> Iterator[str]:
    if (drafting := trials[trials.block_size > 1]).empty:
        return
    fixed, here = drafting[drafting.policy != "auto"], drafting[drafting.server.isna()]
    if len(fixed):
        yield f"A block, which is the last token and its drafts, was {_values(fixed.block_size, 'or')} tokens deep."
    if len(fixed) < len(drafting):
        yield "The auto arms chose each round's number of drafts from measured costs."
    if len(here):
        weights = _listed(map(_source, pd.concat([here["head"], here.draft_model]).dropna()))
        trees = f", as trees of {_values(here.tree_nodes.astype(float), 'or')} nodes where an arm says so"
        yield (
            f"Drafts came from {_values(here.drafter)}{f' (weights: {weights})' * bool(weights)}"
            f"{trees * bool(here.tree_nodes.count())}, and were verified by {_values(here.verifier)}."
        )


def _protocol(found: Findings, trials: pd.DataFrame) -> Iterator[str]:
    apart = sum(arm["timed_apart"] for arm in found.arms)
    yield (
        "After a discarded warm-up, each arm ran beside its baseline on every prompt, in a seeded order"
        + f"; but {apart} trials were timed apart from their baselines" * bool(apart)
        + "."
    )
    yield (
        "Speed is the tokens after the first over the time after the first. Speed-up is the geometric mean of paired "
        "ratios to plain decoding, and acceptance length is 1 plus the drafts accepted per round."
    )
    over = "the repeats of the one prompt" if found.prompts == 1 else "prompts"
    yield f"Intervals are 95% t intervals over {over}. {notes.WITHHELD}"
    if trials.score.notna().any():
        yield f"Answers were scored by {_values(trials.scorer)}, and changes in score are paired."
    left_out = int(found.trials.excluded.notna().sum())
    yield f"Of {len(found.trials):,} trials, {f'{left_out:,}' if left_out else 'none'} had to be left out."
    if cores := busy_cores(trials):
        yield f"The machine was busy: other work took {cores:.1f} cores on average."


def method(found: Findings) -> str:
    ran = found.trials[found.trials.status == "ok"]
    parts = (_engines(ran), _workload(found, ran), _drafting(ran), _protocol(found, ran), notes.caveats(found.arms))
    return " ".join(sentence for part in parts for sentence in part)
