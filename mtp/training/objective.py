"""The loss of a training step, and the examples that it sees."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .chains import HeadRows, Indices
from .examples import Example
from .student import Student

STEP_ROWS = 1400
TEACHER_TEMPERATURE = 0.6  # verification rewards the target's best tokens more than its tail
REGRESSION = 2.0  # the weight of the hidden state's error, as a share of its variance
CHAINED = 0.15  # the share of rows that start a chain
BLOCK_ROWS = 1.25  # rows of blocks, for each row of the examples
BLOCK_DECAY = 4.0  # the drafts over which a block's weights fall by e, as its later ones count less often
_STRANGERS = 256
_LONGEST_GAP = 1024


class Objective:
    """The loss, as a function of the step. What it draws depends on the seed and the step alone."""

    def __init__(self, head: Student, examples: Sequence[Example], drafts: int, seed: int) -> None:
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

    def _starts(self, batch: HeadRows, chance: np.random.Generator) -> Indices:
        """The rows to draft from. A chain's first draft is made at every row, but a block's only at these."""
        roomy = batch.room >= self._drafts
        if not self._head.drafts_blocks:
            return np.flatnonzero(roomy & (chance.random(len(roomy)) < CHAINED))
        rows = np.flatnonzero(batch.answering if batch.answering.any() else batch.room)
        count = math.ceil(BLOCK_ROWS * len(roomy) / (self._drafts + 1))
        return np.sort(chance.permutation(rows)[:count])

    def __call__(self, step: int) -> Tensor:
        head, examples = self._head, self._group(step)
        chance, batch = np.random.default_rng([self._seed, 1, step]), HeadRows(examples)
        self._stretch(batch, examples, chance)
        outputs = list(head.drafts(batch, self._starts(batch, chance), self._drafts))
        origins = np.concatenate([origins for origins, _ in outputs])
        depths = np.concatenate([np.full(len(origins), depth) for depth, (origins, _) in enumerate(outputs)])
        weights = (depths < batch.room[origins]) * (np.exp(-depths / BLOCK_DECAY) if head.drafts_blocks else 1)
        rows = np.minimum(origins + depths, len(batch.room) - 1)
        guess = torch.cat([output for _, output in outputs])

        # The softmax spans the tokens that the target ranks highly somewhere in this batch. A few others, drawn at
        # random and weighted up, stand for the rest of the vocabulary. Tokens that the head lacks teach it nothing.
        nearest = np.searchsorted(head.ids, batch.top_ids).clip(max=len(head.ids) - 1)
        mentioned, places = np.unique(nearest, return_inverse=True)
        rest = np.delete(np.arange(len(head.ids)), mentioned)
        strangers = chance.choice(rest, min(_STRANGERS, len(rest)), replace=False)
        offsets = np.zeros(len(mentioned) + len(strangers), np.float32)
        offsets[len(mentioned) :] = math.log(max(len(rest), 1) / max(len(strangers), 1))
        table = head.lm_head[head.ops.tokens(np.concatenate([mentioned, strangers]))]
        scores = head.logits(head.ops.linear(guess, table)).add(head.floats(offsets)).log_softmax(-1)
        teacher = (head.floats(batch.top_logits[rows]) / TEACHER_TEMPERATURE).softmax(-1)
        teacher = teacher * head.floats((head.ids[nearest] == batch.top_ids)[rows])
        loss = -(teacher * scores.gather(1, head.ops.tokens(places.reshape(batch.top_ids.shape)[rows]))).sum(-1)

        if head.guesses_hidden:
            wanted = head.floats(batch.wanted[rows])
            loss = loss + REGRESSION * (guess - wanted).square().sum(-1) / (wanted.var(0).sum() + 1e-6)
        return (loss * head.floats(weights)).sum() / float(weights.sum())
