"""The trunk's own greedy answers, and the losses that discourage their loops."""

import random
from collections import defaultdict
from typing import Any

import torch

from .corpus import Exchange
from .data import END_OF_TURN, prompt_text

ANSWER_TOKENS = 96


class Answerer:
    def __init__(self, trunk: Any, tokenizer: Any, exchanges: list[Exchange]) -> None:
        self._trunk = trunk
        self._stop = tokenizer.convert_tokens_to_ids(END_OF_TURN)
        self._prompts = tokenizer([prompt_text(tokenizer, e) for e in exchanges])["input_ids"]
        self._by_length: dict[int, list[list[int]]] = defaultdict(list)  # equal lengths need no padding
        for ids in self._prompts:
            self._by_length[len(ids)].append(ids)

    def answer(self, count: int, seed: int, **decoding: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows of a prompt and its answer, and a mask of the answers' tokens."""
        generator = random.Random(seed)
        length = len(generator.choice([ids for ids in self._prompts if len(self._by_length[len(ids)]) >= count]))
        prompts = torch.tensor(generator.sample(self._by_length[length], count))
        rows = self._trunk.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, max_new_tokens=ANSWER_TOKENS, **decoding
        )
        stops = (rows == self._stop) & (torch.arange(rows.shape[1]) >= length)
        return rows, (torch.arange(rows.shape[1]) >= length) & (stops.cumsum(1) - stops.int() == 0)


def repeated(rows: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """Marks the tokens of each 4-gram that its answer already holds."""
    marks = torch.zeros_like(answers)
    for row, (ids, inside) in enumerate(zip(rows.tolist(), answers.tolist(), strict=True)):
        seen = set()
        for at in range(len(ids) - 3):
            if inside[at] and inside[at + 3]:
                if (gram := tuple(ids[at : at + 4])) in seen:
                    marks[row, at : at + 4] = True
                seen.add(gram)
    return marks


def unlikelihood_loss(trunk: Any, rows: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """Sequence-level unlikelihood (Welleck et al., 2019): -log(1 - p) of each repeated token."""
    logits: torch.Tensor = trunk(rows[:, :-1], use_cache=False).logits
    chances = logits.softmax(-1).gather(-1, rows[:, 1:, None])[..., 0]
    return -(1 - chances[repeated(rows, answers)[:, 1:]]).clamp(min=1e-5).log().sum() / answers.sum()


def imitation_loss(trunk: Any, rows: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    counted = answers[:, 1:]
    return torch.nn.functional.cross_entropy(trunk(rows[:, :-1], use_cache=False).logits[counted], rows[:, 1:][counted])
