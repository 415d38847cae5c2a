"""How often the one-bit shortlist finds `lm_head`'s best token, on a real model and real text.

python scripts/shortlist_recall.py MODEL PROMPTS

The trunk's hidden states stand in for a head's, so any model will do. A miss can cost one draft.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import mtp
from mtp.engine.prompts import prompt_ids
from mtp.prompt_files import read_prompts

POSITIONS = 1000  # at most, for each category


def main(name: str, prompts: str) -> None:
    model = mtp.load(name, backend="cpu")
    target, ops = model.target, model.ops
    shortlist = ops.shortlist(target.lm_head, target.config.vocabulary)
    assert shortlist
    hits: dict[str, list[bool]] = defaultdict(list)
    for prompt in read_prompts(Path(prompts)):
        if room := POSITIONS - len(hits[prompt.category]):
            ids = prompt_ids(model.checkpoint, prompt.content, raw=True)[: min(room, 200)]
            hidden = target.forward(ops.tokens(ids), target.new_state())
            best = [listed[scores.argmax()] for listed, scores in (shortlist(row[None]) for row in hidden.normed)]
            hits[prompt.category] += list(np.array(best) == target.greedy(hidden))
    for category, found in hits.items():
        print(f"{category}: {np.mean(found):.1%} of {len(found)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
