"""Times two siblings along one text, so that a difference in speed splits into acceptance and kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtp import Draft
from mtp.engine.acceptors import Scores, Verdict
from mtp.engine.generation import Generation
from mtp.speculation.contracts import parents_of
from mtp.speculation.paths import path_to
from mtp_kernels.ops import Array
from mtp_runtime.target import Target

from ..statistics import paired_ratio


@dataclass
class _Scripted:
    """Does a verification's work, but takes the target's tokens from a script."""

    target: Target
    script: Sequence[int]
    emitted: int = 0
    agreed: int = 0  # tokens that the target would have chosen too
    reads_choices, reads_logits = True, False

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        ops = self.target.ops
        outcome = ops.join([block, scores.choices])

        def read() -> tuple[list[int], list[int]]:
            ids = ops.read_tokens(outcome)
            drafted, own = ids[1 : len(drafts) + 1], ids[len(drafts) + 1 :]
            path = path_to(self.script[self.emitted : -1], drafted, parents_of(drafts))
            tokens = list(self.script[self.emitted : self.emitted + len(path) + 1])
            self.emitted += len(tokens)
            self.agreed += sum(token == own[node + 1] for token, node in zip(tokens, (-1, *path), strict=True))
            return drafted, tokens

        return Verdict(read)


def follow(target: Target, generation: Generation, script: Sequence[int]) -> dict[str, float]:
    """Decodes along a script. The generation must ignore stop tokens and have the script's length."""
    generation.acceptor = acceptor = _Scripted(target, script)
    result = generation.run()
    length = (len(script) - 1) / result.rounds
    return {
        "length": length,
        "rounds_per_s": result.rounds / result.decode_s,
        "agreed": acceptor.agreed,
        "tokens": len(script),
    }


def split(pairs: list[list[dict[str, float]]]) -> dict[str, Any]:
    """From each prompt's two runs: the second's speed over the first's, and its two factors."""
    values = {key: np.array([[run[key] for run in pair] for pair in pairs]).T for key in pairs[0][0]}
    factors = {"acceptance": values["length"], "kernels": values["rounds_per_s"]}
    row: dict[str, Any] = {"prompts": len(pairs)}
    for name, (first, second) in {"tok_s": factors["acceptance"] * factors["kernels"], **factors}.items():
        row[f"{name}_ratio"], row[f"{name}_ratio_ci"], _ = paired_ratio(second, first, *[np.arange(len(pairs))] * 2)
    # One of the two wrote the text, and agrees with all of it.
    return row | {"top1_agreement": float(values["agreed"].min(0).sum() / values["tokens"][0].sum())}
