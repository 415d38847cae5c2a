"""Plays a trial's rounds again, untimed, to note what the drafter and the target made of each token."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import entr, log_softmax

from mtp import Context, DepthPolicy, Draft, Drafter, Round
from mtp.engine.acceptors import Acceptor, Scores, Verdict
from mtp.engine.generation import Generation
from mtp.engine.proposals import Proposals
from mtp.predictors import Path
from mtp.speculation.contracts import parents_of
from mtp.speculation.paths import chain
from mtp.speculation.sampling import Sampler, Stream
from mtp_kernels.ops import Array
from mtp_kernels.trees import lineages
from mtp_kernels.weights import Floats

from ..analysis.quality import distances, logits_after
from .untimed_passes import ReadingConfidence, Start

_OF_DRAFTS = ("draft_confidence", "draft_probability", "draft_entropy")
_OF_TOKENS = ("token_regret", "token_probability", "token_draft_probability")


def _paths(tokens: Sequence[int], parents: Sequence[int]) -> list[Path]:
    return [tuple(tokens[index] for index in lineage) for lineage in lineages(parents or chain(len(tokens)))]


class Script:
    """The trial's rounds, and the notes that are taken along them."""

    def __init__(self, first: int, rounds: Sequence[Round], least_extended: Sequence[float]) -> None:
        self.least_extended = [0.0, *least_extended]  # by round; it shapes a tree
        self.rounds, self.at = [Round((), (first,)), *rounds], 0  # the prefill gives a token as a round does
        self.is_faithful = True  # the drafter has just proposed what it did then
        self.notes: dict[str, list[Any]] = {name: [] for name in (*_OF_DRAFTS, *_OF_TOKENS)}


class _Drafting(Drafter):
    """Proposes the trial's drafts, with the confidences that the real drafter gives them now."""

    def __init__(self, drafter: Drafter, script: Script) -> None:
        super().__init__(drafter.model)
        self._drafter, self._script, self.layers = drafter, script, drafter.layers

    def observe(self, context: Context) -> None:
        self._drafter.observe(context)

    def propose(self, context: Context, count: int) -> Iterable[Draft]:
        played = self._script.rounds[self._script.at]
        context.least_extended = self._script.least_extended[self._script.at]
        proposals = Proposals(context, DepthPolicy(len(played.drafts) + len(played.dropped)), None, count)
        proposals.collect(self._drafter)
        made = proposals.kept
        again = dict(zip(_paths([draft.token for draft in made], parents_of(made)), made, strict=True))
        found = [again.get(path) for path in _paths(played.drafts, played.parents)]
        self._script.is_faithful = None not in found
        self._script.notes["draft_confidence"] += [draft and draft.confidence for draft in found]
        parents = played.parents or chain(len(found))
        return [
            Draft(token, draft.confidence if draft else 1.0, draft.distribution if draft else None, parent)
            for token, draft, parent in zip(played.drafts, found, parents, strict=True)
        ]


class _Accepting:
    """Emits the trial's tokens. The real acceptor runs too, so that chance is used up as it was."""

    reads_logits = True

    def __init__(self, acceptor: Acceptor, script: Script, sampler: Sampler) -> None:
        self._acceptor, self._script, self._sampler = acceptor, script, sampler
        self.reads_choices, self.reads_on_device = acceptor.reads_choices, getattr(acceptor, "reads_on_device", False)
        self.unbudgeted: Iterator[Floats] | None = None  # the model's own logits, for each coming token

    def _note_drafts(self, played: Round, logits: Any) -> None:
        parents = played.parents or chain(len(played.drafts))
        rows = {parent: np.exp(log_softmax(logits[parent + 1].astype(np.float64))) for parent in set(parents)}
        entropies = {parent: float(entr(row).sum()) for parent, row in rows.items()}
        for token, parent in zip(played.drafts, parents, strict=True):
            self._script.notes["draft_probability"].append(float(rows[parent][token]))
            self._script.notes["draft_entropy"].append(entropies[parent])

    def _note_tokens(self, played: Round, logits: Any, drafts: Sequence[Draft]) -> None:
        sampler, parents, notes = self._sampler, parents_of(drafts), self._script.notes
        for place, (token, node) in enumerate(zip(played.tokens, (-1, *played.path), strict=True)):
            before = played.tokens[:place]
            scores = log_softmax(sampler.penalized(logits[node + 1], before).astype(np.float64))
            notes["token_regret"].append(float(scores.max() - scores[token]))
            if sampler.settings.temperature:
                wanted = sampler.distribution(logits[node + 1], before).probability(token)
                notes["token_probability"].append(wanted or math.exp(scores[token]))  # it was beyond the cut
                draft = drafts[parents.index(node)] if node in parents and self._script.is_faithful else None
                offered = draft and (draft.distribution.probability(token) if draft.distribution else draft[0] == token)
                notes["token_draft_probability"].append(None if offered is None else float(offered))

    def _note_budget(self, played: Round, logits: Any) -> None:
        if self.unbudgeted:
            own = np.array(list(itertools.islice(self.unbudgeted, len(played.tokens))))
            kl, same = distances(own, logits[[node + 1 for node in (-1, *played.path)]])
            self._script.notes["token_budget_kl"] += kl.tolist()
            self._script.notes["token_budget_same"] += same.tolist()

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        verdict, script = self._acceptor(scores, block, drafts), self._script

        def read() -> tuple[list[int], list[int]]:
            verdict.read()
            played, script.at = script.rounds[script.at], script.at + 1
            self._note_drafts(played, scores.logits)
            self._note_tokens(played, scores.logits, drafts)
            self._note_budget(played, scores.logits)
            self._sampler.advance(played.tokens)
            return list(played.drafts), list(played.tokens)

        return Verdict(read)


def token_notes(start: Start, script: Script) -> dict[str, Any]:
    """The columns for the trial that played that script."""
    generation: Generation = start(policy=ReadingConfidence, min_confidence=0)
    request = generation.request
    sampler = Sampler(request.sampling, Stream(0), generation.model.shape.vocabulary)
    sampler.advance(request.prompt_ids, answer=False)
    assert generation.drafter
    generation.drafter = _Drafting(generation.drafter, script)
    generation.acceptor = accepting = _Accepting(generation.acceptor, script, sampler)
    if request.expert_budget:
        with generation.model.ops.running():
            deque(generation.prefill(), 0)  # which no budget binds
        script.notes |= {"token_budget_kl": [0.0], "token_budget_same": [True]}
        fed = [token for played in script.rounds for token in played.tokens][:-1]
        rows = logits_after(generation.model, generation.prepare().state.copy(), fed)
        accepting.unbudgeted = itertools.chain.from_iterable(rows)
    generation.run()
    return script.notes
