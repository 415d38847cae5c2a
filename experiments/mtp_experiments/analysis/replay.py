"""Plays recorded draft chains under other settings. No model is needed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from mtp import DepthPolicy, MtpError, Round
from mtp.engine.acceptors import matching
from mtp.speculation import registry
from mtp.speculation.policies import AUTO_BLOCK_SIZE, Auto, Cutoff
from mtp_kernels.backends import BACKENDS

from .costs import Costs, family_costs
from .rounds import Rounds
from .summary import checked

Chain = tuple[list[int], list[float]]  # drafts, and their confidences
Trace = tuple[list[int], list[Chain]]  # the answer, and the chain that follows each token but the last


def _verified(policy: DepthPolicy, confidences: Sequence[float]) -> tuple[int, int]:
    """How many drafts of a chain the loop would make, and how many of those it would verify."""
    made, wanted = 0, min(policy.depth(()), policy.most)
    while made < min(wanted, len(confidences)):
        made += 1
        wanted = min(policy.depth(confidences[:made]), policy.most)
    return made, max(0, made - 1, min(made, wanted))


def play(trace: Trace, policy: DepthPolicy, costs: Costs | None = None) -> Iterator[Round]:
    """The rounds that the policy would play. With `costs`, they take the time that those predict."""
    (tokens, chains), at = trace, 0
    while at < len(chains):
        drafts, confidences = chains[at]
        made, kept = _verified(policy, confidences)
        following = tokens[at + 1 : at + kept + 2]  # fewer than the block, where a stop token ended the answer
        emitted = matching(drafts[: min(kept, len(following) - 1)], following)
        draft_s = costs.draft_s[made] if costs else 0
        seconds = costs.seconds[kept] - costs.draft_s[kept] + draft_s if costs else 0
        notes = (tuple(drafts[kept:made]), tuple(confidences[:made]), draft_s)
        policy.observe(finished := Round(tuple(drafts[:kept]), tuple(emitted), seconds, *notes))
        at += len(emitted)
        yield finished


class Recording:
    """The traces of one family of arms."""

    def __init__(self, traced: pd.DataFrame, costs: Costs | None) -> None:
        first = traced.iloc[0]
        self.depth, self.costs = int(traced.trace_depth.min()), costs
        self.is_exact = BACKENDS[first.backend].batch_invariant and registry.is_built_in("drafter", first.drafter)
        self.prompts = traced.prompt_index.to_numpy()
        self.traces: list[Trace] = [
            (tokens.tolist(), [(d.tolist(), c.tolist()) for d, c in zip(drafts, confidences, strict=True)])
            for tokens, drafts, confidences in zip(
                traced.trace_tokens, traced.trace_drafts, traced.trace_confidences, strict=True
            )
        ]

    def rounds(self, policy: DepthPolicy) -> Rounds:
        played = [list(play(trace, policy, self.costs)) for trace in self.traces]
        drafted, accepted = (
            [[len(r.drafts) for r in some] for some in played],
            [[r.accepted for r in some] for some in played],
        )
        return Rounds.of(drafted, accepted, self.prompts, sum(len(r.dropped) for some in played for r in some))


def recordings(trials: pd.DataFrame) -> dict[tuple[str, str], Recording]:
    costs, traced = family_costs(trials), trials[trials.trace_depth.notna()].sort_values(["arm_index", "prompt_index"])
    return {key: Recording(some, costs.get(key)) for key, some in traced.groupby(["model", "family"], sort=False)}


def _policy(recording: Recording, block_size: Any, least: Any) -> DepthPolicy:
    largest = recording.depth + 1
    if block_size != "auto" and block_size not in range(1, largest + 1):
        raise MtpError(
            f"the run recorded {recording.depth} drafts, so block sizes from 1 to {largest} and auto can be replayed, "
            f"not {block_size!r:.20}; record it again with a larger --record"
        )
    if isinstance(least, str) or not 0 <= least <= 1:
        raise MtpError(f"min_confidence must be a number from 0 to 1, not {least!r:.20}")
    if block_size == "auto" and recording.costs is None:
        raise MtpError("these trials hold no calibration, which `auto` needs; record more tokens, or pass every trial")
    policy = Auto(min(largest, AUTO_BLOCK_SIZE) - 1) if block_size == "auto" else DepthPolicy(int(block_size) - 1)
    return Cutoff(policy, least) if least else policy


def _many(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def replay_rows(trials: pd.DataFrame, block_size: Any = None, min_confidence: Any = 0) -> list[dict[str, Any]]:
    trials, rows = checked(trials), []
    if not (found := recordings(trials)):
        raise MtpError("this run recorded no draft chains; run it again with --record 7")
    for (model, family), recording in found.items():
        sizes = range(2, recording.depth + 2) if block_size is None else _many(block_size)
        for size, least in itertools.product(sizes, _many(min_confidence)):
            policy = _policy(recording, size, least)
            rounds = recording.rounds(policy)
            rows.append(
                {"model": model, "family": family, "block_size": size, "drafts": policy.most, "min_confidence": least}
                | {"exact": bool(recording.is_exact and size != "auto"), **rounds.figures(policy.most)}
                | {"predicted_speedup": recording.costs and recording.costs.speedup(rounds)}
                | {"synthetic": bool(trials.synthetic[trials.model == model].any())}
            )
    return rows


def replay(
    trials: pd.DataFrame,
    block_size: int | str | Iterable[int | str] | None = None,
    min_confidence: float | Iterable[float] = 0,
) -> pd.DataFrame:
    """Acceptance and predicted speed-up under other settings, from a sweep that was run with `record`.

    The default is every block size that was recorded. `exact` is false where the figures are estimates.
    """
    return pd.DataFrame(replay_rows(trials, block_size, min_confidence))
