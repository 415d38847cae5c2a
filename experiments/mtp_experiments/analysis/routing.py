"""What recorded routing shows: how tokens share experts, the load on each, and what drafts and caches cost."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import entr

from mtp import MtpError
from mtp.settings import MAX_BLOCK_SIZE
from mtp_runtime.routing import Routing
from mtp_runtime.streaming.budget import slots_in

from ..storage.columns import KEY
from ..storage.routing import RoutingRecord
from . import expert_caches
from .rounds import flat
from .statistics import by_prompt, pooled
from .tokens import draft_places

Row = dict[str, Any]
Sets = NDArray[np.uint64]  # [rows, layers, words], with a bit for each expert
NOT_RECORDED = "this run recorded no routing; run it again with --record-routing"


def recorded(trials: pd.DataFrame) -> pd.DataFrame:
    return trials[(trials.status == "ok") & trials.routing.notna()]


def _sets(routing: Routing, experts: int) -> Sets:
    words, bits = np.divmod(routing.experts.astype(np.uint64), np.uint64(64))
    masks = np.uint64(1) << bits
    return np.stack([np.bitwise_or.reduce(masks * (words == word), -1) for word in range(-(-experts // 64))], -1)


def _sizes(sets: Sets) -> NDArray[Any]:
    """[rows, layers]."""
    return np.asarray(np.bitwise_count(sets).sum(-1, dtype=int))


class _Trial:
    """One trial's recording, with what became of each row that its rounds verified."""

    def __init__(self, trial: Any) -> None:
        self.row, self.record = trial, RoutingRecord.decoded(trial.routing)
        sizes = np.asarray(trial.round_drafted, int) + 1
        if sizes.sum() != len(self.record.rounds):
            raise MtpError("a trial's routing does not fit its rounds; run the sweep again")
        self.starts, self.rounds = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self.kept, emitted = np.ones(sizes.sum(), bool), np.asarray(trial.round_accepted, int) + 1
        self.positions = (np.cumsum(emitted) - emitted)[self.rounds]  # in the answer
        self.tokens = np.asarray(trial.token_ids)[self.positions]
        if trial.drafted:
            drafts, is_draft = draft_places(trial), np.arange(len(self.kept)) != self.starts[self.rounds]
            self.kept[is_draft], self.positions[is_draft] = drafts["accepted"], drafts["position"]
            self.tokens[is_draft] = drafts["token_id"]
        self.sets = _sets(self.record.rounds, int(self.record.layers.experts[0]))

    def by_round(self, kept_only: bool) -> NDArray[Any]:
        """[rounds, layers]: their distinct experts."""
        sets = self.sets * self.kept[:, None, None] if kept_only else self.sets
        return _sizes(np.bitwise_or.reduceat(sets, self.starts) if len(sets) else sets)


class ArmRouting:
    """An arm's recordings. Figures of tokens are of the answers' own, and are means over layers."""

    def __init__(self, trials: pd.DataFrame) -> None:
        used = ["routing", "prompt_index", "token_ids", "drafted", "draft_accepted"]
        self._trials = list(map(_Trial, trials[used + list(trials.filter(like="round_"))].itertuples()))
        first, record = trials.iloc[0], self._trials[0].record
        self.arm, self.baseline = first.arm, first.baseline
        self.about = {"arm": first.arm, "model": first.model, "lossy": bool(first.lossy)}
        self.about |= {"synthetic": bool(first.synthetic)}
        self.layers, self.experts = record.layers, int(record.layers.experts[0])
        self.top_k, self._prompts = record.rounds.experts.shape[2], trials.prompt_index.to_numpy()
        self._own_slots = [int(slots) for slots in trials.expert_slots.dropna().unique()]
        self._answers = [trial.sets[trial.kept] for trial in self._trials]
        self.tokens = sum(map(len, self._answers))
        self._with_companions = self.tokens + int(trials.companion_tokens.sum())

    def _mean(self, name: str, values: Sequence[NDArray[Any]], most: float) -> Row:
        """Of each trial's values, with an interval over prompts."""
        totals, counts = by_prompt(
            self._prompts, *np.array([(v.sum(), v.size) for v in values], float).reshape(-1, 2).T
        )
        mean, interval = pooled(totals, counts, 0, most)
        return {name: mean, f"{name}_ci": interval}

    @cached_property
    def load(self) -> NDArray[Any]:
        """[layers, experts]: the share of tokens that go to each."""
        chosen = np.concatenate([trial.record.rounds.experts[trial.kept] for trial in self._trials])
        counts = [np.bincount(layer.ravel(), minlength=self.experts) for layer in chosen.swapaxes(0, 1)]
        return np.array(counts) / max(1, self.tokens)

    def blocks(self) -> Iterator[Row]:
        """The distinct experts of neighbouring tokens, beside those of tokens that chose independently."""
        unions = self._answers
        for size in range(2, min(MAX_BLOCK_SIZE, max(map(len, unions))) + 1):
            unions = [union[:-1] | answer[size - 1 :] for union, answer in zip(unions, self._answers, strict=True)]
            yield {
                **self.about,
                "tokens": size,
                **self._mean("distinct_experts", list(map(_sizes, unions)), self.experts),
                "chance": self.experts * (1 - (1 - self.top_k / self.experts) ** size),
                "chance_at_load": float((1 - (1 - self.load) ** size).sum(1).mean()),
            }

    def overlap(self) -> Iterator[Row]:
        """The share of a token's experts that a later token has too."""
        chance = {"chance": self.top_k / self.experts}
        chance["chance_at_load"] = float(np.square(self.load).sum(1).mean() / self.top_k)
        for distance in range(1, min(MAX_BLOCK_SIZE + 1, max(map(len, self._answers)))):
            shares = [_sizes(answer[distance:] & answer[:-distance]) / self.top_k for answer in self._answers]
            yield {**self.about, "distance": distance, **self._mean("overlap", shares, 1), **chance}

    def by_layer(self) -> Iterator[Row]:
        pairs = np.concatenate([_sizes(answer[1:] & answer[:-1]) for answer in self._answers])
        largest = np.concatenate([trial.record.rounds.weights[trial.kept, :, 0] for trial in self._trials])
        for at, load in enumerate(self.load if self.tokens else ()):
            yield {
                **self.about,
                "layer": int(self.layers.numbers[at]),
                "used": int(np.count_nonzero(load)),
                "effective": float(np.exp(entr(load / self.top_k).sum())),
                "busiest": float(load.max()),
                "overlap": float(pairs[:, at].mean() / self.top_k) if len(pairs) else None,
                "largest_weight": float(largest[:, at].mean()),
                "load": load.tolist(),
            }

    def rejected(self) -> Iterator[Row]:
        """The experts that its rounds verified with, and the part of them that only rejected drafts asked for."""
        if not self.tokens:
            return
        sizes = self.layers.expert_bytes[: len(self.layers.numbers)]
        distinct = [trial.by_round(kept_only=False) for trial in self._trials]
        read = np.array([(each @ sizes).sum() for each in distinct])
        wasted = read - [(trial.by_round(kept_only=True) @ sizes).sum() for trial in self._trials]
        tops, bottoms = by_prompt(self._prompts, wasted, read)
        share, interval = pooled(tops, bottoms, 0, 1)
        rounds = sum(map(len, distinct))
        yield {
            **self.about,
            "rounds": rounds,
            "rows": sum(len(trial.kept) for trial in self._trials) / rounds,
            **self._mean("distinct_experts", distinct, self.experts),
            "bytes": int(read.sum()),
            "rejected_bytes": int(wasted.sum()),
            "mb_per_token": float(read.sum() / 1e6 / self.tokens),
            "rejected_mb_per_token": float(wasted.sum() / 1e6 / self.tokens),
            "rejected_share": share,
            "rejected_share_ci": interval,
        }

    def _slots(self, requests: Sequence[int | str]) -> list[int]:
        each = int(self.layers.expert_bytes.sum())
        if requests:
            return sorted({slots_in(request, each, self.top_k, self.experts) for request in requests})
        usual = [self.top_k, 2 * self.top_k, *(self.experts * quarters // 4 for quarters in range(1, 5))]
        return sorted({slots for slots in usual + self._own_slots if self.top_k <= slots <= self.experts})

    def caches(self, requests: Sequence[int | str] = ()) -> Iterator[Row]:
        sizes = self._slots(requests)
        totals = np.sum([expert_caches.replayed(trial.record, sizes) for trial in self._trials], 0)
        for policy, of_policy in zip(expert_caches.POLICIES, totals.tolist(), strict=True):
            for slots, found in zip(sizes, of_policy, strict=True):
                counts = dict(zip(expert_caches.COUNTS, found, strict=True))
                memory = np.minimum(slots, self.layers.experts) @ self.layers.expert_bytes
                wanted = counts["hits"] + counts["misses"]
                yield {
                    **self.about,
                    "policy": policy,
                    "slots": slots,
                    "memory_mb": float(memory / 1e6),
                    **counts,
                    "hit_rate": counts["hits"] / wanted if wanted else None,
                    "mb_per_token": counts["bytes"] / 1e6 / self._with_companions if wanted else None,
                }


class RoutingFigures:
    """A run's routing as rows. The first three tables skip an arm whose text is its baseline's."""

    def __init__(self, trials: pd.DataFrame, expert_cache: Sequence[int | str] = ()) -> None:
        self._expert_cache = expert_cache
        self.arms = [ArmRouting(some) for _, some in recorded(trials).groupby(["arm_index", "arm", "model"])]
        texts = {arm.arm if arm.about["lossy"] else arm.baseline: arm for arm in reversed(self.arms)}
        self.texts = [arm for arm in self.arms if arm in texts.values()]

    @cached_property
    def blocks(self) -> list[Row]:
        return [row for arm in self.texts for row in arm.blocks()]

    @cached_property
    def overlap(self) -> list[Row]:
        return [row for arm in self.texts for row in arm.overlap()]

    @cached_property
    def layers(self) -> list[Row]:
        return [row for arm in self.texts for row in arm.by_layer()]

    @cached_property
    def rejected(self) -> list[Row]:
        return [row for arm in self.arms for row in arm.rejected()]

    @cached_property
    def caches(self) -> list[Row]:
        return [row for arm in self.arms for row in arm.caches(self._expert_cache)]

    @property
    def tables(self) -> dict[str, list[Row]]:
        return {name: getattr(self, name) for name in ("blocks", "overlap", "layers", "rejected", "caches")}


def routing_rows(trials: pd.DataFrame) -> pd.DataFrame:
    """A row for each row of a prompt or of a round."""
    trials, frames = recorded(trials), []
    for at, trial in enumerate(map(_Trial, trials.itertuples())):
        prompt, rounds = trial.record.prompt, trial.record.rounds
        before = np.arange(-len(prompt), 0)
        own = {
            "round": flat([np.full(len(prompt), -1), trial.rounds]),
            "position": flat([before, trial.positions]),
            "token_id": flat([np.asarray(trial.row.prompt_ids)[before], trial.tokens]),
            "kept": flat([np.ones(len(prompt)), trial.kept], bool),
            "experts": [*prompt.experts, *rounds.experts],
            "weights": [*prompt.weights, *rounds.weights],
        }
        frames.append(pd.DataFrame(trials[[*KEY, "family", "category", "lossy"]].iloc[at].to_dict() | own))
    return pd.concat(frames, ignore_index=True)
