"""Plays recorded drafts under other settings. No model is needed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from mtp import DepthPolicy, MtpError, Round
from mtp.speculation import registry
from mtp.speculation.paths import chain, path_to
from mtp.speculation.policies import AUTO_BLOCK_SIZE, Auto, Cutoff
from mtp_kernels.backends import BACKENDS

from .costs import Costs, Study, studies, study_costs
from .rounds import Rounds
from .summary import checked

Block = tuple[list[int], list[float], list[int]]  # drafts, their confidences, and their parents if any branch
Trace = tuple[list[int], list[Block]]  # the answer, and the block that follows each token but the last


def _verified(policy: DepthPolicy, confidences: Sequence[float]) -> tuple[int, int]:
    """How many of a block's drafts the loop would make, and how many of those it would verify."""
    made, wanted = 0, min(policy.depth(()), policy.most)
    while made < min(wanted, len(confidences)):
        made += 1
        wanted = min(policy.depth(confidences[:made]), policy.most)
    return made, max(0, made - 1, min(made, wanted))


def play(trace: Trace, policy: DepthPolicy, costs: Costs | None = None) -> Iterator[Round]:
    """The rounds that the policy would play. With `costs`, they take the time that those predict."""
    (tokens, blocks), at = trace, 0
    while at < len(blocks):
        drafts, confidences, parents = blocks[at]
        made, kept = _verified(policy, confidences)
        following = tokens[at + 1 : at + kept + 2]  # fewer than the block, where a stop token ended the answer
        accepted = len(path_to(following[:-1], drafts, parents[:kept] or chain(kept)))
        draft_s = costs.draft_s[made] if costs else 0
        seconds = costs.seconds[kept] - costs.draft_s[kept] + draft_s if costs else 0
        notes = (seconds, tuple(drafts[kept:made]), tuple(confidences[:made]), draft_s)
        finished = Round(tuple(drafts[:kept]), tuple(following[: accepted + 1]), *notes, parents=tuple(parents[:kept]))
        policy.observe(finished)
        at += accepted + 1
        yield finished


def _trace(trial: Any) -> Trace:
    drafts, confidences = ([each.tolist() for each in part] for part in (trial.trace_drafts, trial.trace_confidences))
    branches = hasattr(trial.trace_parents, "__len__")
    parents = [each.tolist() for each in trial.trace_parents] if branches else [[]] * len(drafts)
    return trial.trace_tokens.tolist(), list(zip(drafts, confidences, parents, strict=True))


class Recording:
    """The traces of one family of arms, or of one block size where they hold for no other."""

    def __init__(self, traced: pd.DataFrame, costs: Costs | None) -> None:
        first = traced.iloc[0]
        self.depth, self.costs = int(traced.trace_depth.min()), costs
        self.nodes = None if pd.isna(first.trace_nodes) else int(first.trace_nodes)
        is_known = registry.is_built_in("drafter", first.drafter) and not traced.remembers.eq(True).any()
        self.is_exact = BACKENDS[first.backend].batch_invariant and is_known
        self.prompts = traced.prompt_index.to_numpy()
        self.traces = list(map(_trace, traced.filter(like="trace_").itertuples()))
        self._branches = traced.trace_parents.notna().any()

    def rounds(self, policy: DepthPolicy) -> Rounds:
        played = [list(play(trace, policy, self.costs)) for trace in self.traces]
        drafted = [[len(r.drafts) for r in some] for some in played]
        accepted = [[r.accepted for r in some] for some in played]
        judged = [[r.judged for r in some] for some in played if self._branches]
        return Rounds.of(drafted, accepted, self.prompts, sum(len(r.dropped) for some in played for r in some), judged)


def recordings(trials: pd.DataFrame) -> dict[Study, Recording]:
    traced = trials[trials.trace_depth.notna()].sort_values(["arm_index", "prompt_index"])
    costs = study_costs(trials) if len(traced) else {}
    return {study: Recording(some, costs.get(study)) for study, some in studies(traced)}


def _recording_for(family: str, by_size: dict[int, Recording], block_size: Any) -> Recording:
    """The one that holds for that block size. That of size 0 holds for all that it is deep enough for."""
    if recording := by_size.get(0):
        if block_size != "auto" and block_size not in range(1, (largest := recording.depth + 1) + 1):
            raise MtpError(
                f"the run recorded {recording.depth} drafts, so block sizes from 1 to {largest} and auto can be "
                f"replayed, not {block_size!r:.20}; record it again with a larger --record"
            )
        return recording
    if (wanted := AUTO_BLOCK_SIZE if block_size == "auto" else block_size) not in list(by_size):
        raise MtpError(
            f"the drafts of {family} at one block size are not the first of those at another, so only block "
            f"{' and '.join(map(str, by_size))} can be replayed; record it again with --block-size {wanted!r:.20}"
        )
    return by_size[wanted]


def _policy(recording: Recording, depth: int, is_auto: bool, nodes: Any, least: Any) -> DepthPolicy:
    if isinstance(least, str) or not 0 <= least <= 1:
        raise MtpError(f"min_confidence must be a number from 0 to 1, not {least!r:.20}")
    if recording.nodes and nodes not in range(1, recording.nodes + 1):
        raise MtpError(f"the run recorded trees of {recording.nodes} nodes; replay that many or fewer")
    if is_auto and recording.costs is None:
        raise MtpError("these trials hold no calibration, which `auto` needs; record more tokens, or pass every trial")
    policy = (Auto if is_auto else DepthPolicy)(int(nodes or depth))
    policy = policy.for_trees() if nodes else policy
    return Cutoff(policy, least) if least else policy


def _many(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _replayed(recording: Recording, block_size: Any, nodes: Any, least: Any) -> dict[str, Any]:
    is_auto = block_size == "auto"
    depth = min(recording.depth, AUTO_BLOCK_SIZE - 1) if is_auto else int(block_size) - 1
    rounds = recording.rounds(policy := _policy(recording, depth, is_auto, nodes, least))
    speedup, interval = recording.costs.predict(rounds) if recording.costs else (None, None)
    return (
        {"block_size": block_size, "drafts": policy.most, "tree_nodes": nodes, "min_confidence": least}
        | {"exact": bool(recording.is_exact and not is_auto), **rounds.figures(depth)}
        | {"predicted_speedup": speedup, "predicted_speedup_ci": interval}
    )


def replay_rows(
    trials: pd.DataFrame, block_size: Any = None, min_confidence: Any = 0, tree_nodes: Any = None
) -> list[dict[str, Any]]:
    trials, rows, families = checked(trials), [], dict[tuple[str, str], dict[int, Recording]]()
    if not (found := recordings(trials)):
        raise MtpError("this run recorded no drafts; run it again with --record 7")
    if tree_nodes is not None and not any(recording.nodes for recording in found.values()):
        raise MtpError("this run recorded no trees; run it again with --tree-nodes")
    for (model, family, size), recording in found.items():
        families.setdefault((model, family), {})[size] = recording
    for (model, family), by_size in families.items():
        about = {"model": model, "family": family, "synthetic": bool(trials.synthetic[trials.model == model].any())}
        recorded = range(2, by_size[0].depth + 2) if 0 in by_size else list(by_size)
        for size in recorded if block_size is None else _many(block_size):
            recording = _recording_for(family, by_size, size)
            counts = _many(tree_nodes) if recording.nodes and tree_nodes is not None else [recording.nodes]
            settings = itertools.product(counts, _many(min_confidence))
            rows += [about | _replayed(recording, size, nodes, least) for nodes, least in settings]
    return rows


def replay(
    trials: pd.DataFrame,
    block_size: int | str | Iterable[int | str] | None = None,
    min_confidence: float | Iterable[float] = 0,
    tree_nodes: int | Iterable[int] | None = None,
) -> pd.DataFrame:
    """Acceptance and predicted speed-up under other settings, from a sweep that was run with `record`.

    The default is every block size that was recorded. `exact` is false where the figures are estimates.
    """
    return pd.DataFrame(replay_rows(trials, block_size, min_confidence, tree_nodes))
