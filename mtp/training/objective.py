"""The loss of a training step, and the examples that it sees."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .chains import HeadRows, TorchHead
from .examples import Example

STEP_ROWS = 1400
TEACHER_TEMPERATURE = 0.6  # verification rewards the target's best tokens more than its tail
REGRESSION = 2.0  # the weight of the hidden state's error, as a share of its variance
CHAINED = 0.15  # the share of rows that start a chain
LINK_WEIGHT = 1.0  # of a later link, against a first draft
_STRANGERS = 256
_LONGEST_GAP = 1024


class Objective:
    """The loss, as a function of the step. What it draws depends on the seed and the step alone."""

    def __init__(self, head: TorchHead, examples: Sequence[Example], drafts: int, seed: int) -> None:
        self._head, self._examples, self._drafts, self._seed = head, examples, drafts, seed
        self._groups: list[list[Example]] = []
        self._epochs = 0

    def _group(self, step: int) -> list[Example]:
        while step >= len(self._groups):
            rows = STEP_ROWS
            for index in np.random.default_rng([self._seed, 0, self._epochs]).permutation(len(self._examples)):
                if rows >= STEP_ROWS:
                    self._groups.append([])
                    rows = 0
                self._groups[-1].append(self._examples[index])
                rows += len(self._examples[index].tokens)
            if rows < STEP_ROWS / 2 and len(self._groups[-1]) < len(self._examples):
                self._groups.pop()  # a small remainder would make a noisy step
            self._epochs += 1
        return self._groups[step]

    def tokens_seen(self, steps: int) -> int:
        return sum(len(example.tokens) for step in range(steps) for example in self._group(step))

    def _stretch(self, batch: HeadRows, examples: Sequence[Example], chance: np.random.Generator) -> None:
        """Skips positions inside some prompts, so that short examples teach long distances too."""
        for span, example in zip(batch.spans[1:], examples, strict=True):
            if chance.random() < 0.4:
                at = span.start + chance.integers(example.answer_start - batch.shared)
                batch.positions[at : span.end] += chance.integers(min(_LONGEST_GAP, self._head.config.context))

    def __call__(self, step: int) -> Tensor:
        head, examples = self._head, self._group(step)
        chance, batch = np.random.default_rng([self._seed, 1, step]), HeadRows(examples)
        self._stretch(batch, examples, chance)
        every = np.arange(len(batch.room))
        starts = every[(batch.room >= self._drafts) & (chance.random(len(every)) < CHAINED)]
        outputs = list(head.chains(batch, starts, self._drafts))
        rows = np.concatenate([every, *(starts + depth for depth in range(1, len(outputs)))])
        guess, wanted = torch.cat(outputs), head.floats(batch.wanted[rows])

        # The softmax spans the tokens that the target ranks highly somewhere in this batch. A few others, drawn at
        # random and weighted up, stand for the rest of the vocabulary.
        mentioned, places = np.unique(batch.top_ids, return_inverse=True)
        rest = np.delete(np.arange(head.config.vocabulary), mentioned)
        strangers = chance.choice(rest, min(_STRANGERS, len(rest)), replace=False)
        offsets = np.zeros(len(mentioned) + len(strangers), np.float32)
        offsets[len(mentioned) :] = math.log(max(len(rest), 1) / max(len(strangers), 1))
        table = head.lm_head[head.ops.tokens(np.concatenate([mentioned, strangers]))].float()
        scores = torch.addmm(head.floats(offsets), guess, table.T).log_softmax(-1)
        teacher = (head.floats(batch.top_logits[rows]) / TEACHER_TEMPERATURE).softmax(-1)
        surprise = -(teacher * scores.gather(1, head.ops.tokens(places.reshape(batch.top_ids.shape)[rows]))).sum(-1)

        error = (guess - wanted).square().sum(-1) / (wanted.var(0).sum() + 1e-6)
        weights = head.floats(np.where(np.arange(len(rows)) < len(every), 1, LINK_WEIGHT).astype(np.float32))
        return ((surprise + REGRESSION * error) * weights).sum() / weights.sum()
