"""A run as a row for each draft."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mtp_kernels.trees import lineages

from ..storage.columns import KEY
from .rounds import flat, listed

_OF_TRIAL = (*KEY, "family", "category", "lossy")
_NOTED = {"confidence": "draft_confidence", "probability": "draft_probability", "entropy": "draft_entropy"}
_KINDS = {
    "bytes": r".*\\x[89a-f][0-9a-f].*",
    "special": r"<\|.+\|>|</?\w+>",
    "space": r"\s*",
    "number": r"\s*\d+",
    "word start": r"\s+[^\w\s]?\w.*",
    "word part": r"[^\w\s]?\w.*",
}


def kind_of(text: str) -> str:
    return next((kind for kind, form in _KINDS.items() if re.fullmatch(form, text, re.DOTALL)), "punctuation")


def draft_places(trial: Any) -> dict[str, NDArray[Any]]:
    """Where each of a trial's drafts is, and what became of it."""
    counts, kept = np.asarray(trial.round_drafted, int), np.asarray(trial.round_accepted, int)
    rounds = np.repeat(np.arange(len(counts)), counts)
    starts = (np.cumsum(counts) - counts)[rounds]
    node = np.arange(len(rounds)) - starts
    parent, depth, accepted = node - 1, node + 1, node < kept[rounds]
    if hasattr(trial.round_parents, "__len__"):
        parent, accepted = flat(trial.round_parents), np.asarray(trial.draft_accepted, bool)
        depth = np.array([len(path) for parents in trial.round_parents for path in lineages(parents.tolist())], int)
    position, tokens = (np.cumsum(kept + 1) - kept - 1)[rounds] + depth, flat(trial.round_drafts)
    # A drafted stop token ends its round without counting as accepted, but it was not wrong.
    is_stop = (position == len(trial.token_ids) - 1) & (tokens == trial.token_ids[-1])
    return {
        "round": rounds,
        "node": node,
        "parent": parent,
        "depth": depth,
        "position": position,
        "token_id": tokens,
        "accepted": accepted,
        "judged": ((parent < 0) | accepted[starts + np.maximum(parent, 0)]) & ~is_stop,
    }


def token_rows(trials: pd.DataFrame) -> pd.DataFrame:
    """Of the trials that ran here. Where the token pass did not run, its three columns are null."""
    trials = trials[(trials.status == "ok") & trials.server.isna() & (trials.drafted > 0)]
    used = trials[["token_ids", "round_drafted", "round_accepted", "round_drafts", "round_parents", "draft_accepted"]]
    shapes, counts = list(map(draft_places, used.itertuples())), trials.drafted.to_numpy(int)

    def noted(name: str, kind: type) -> NDArray[Any]:
        cells = zip(trials[name], listed(trials[name]), counts, strict=True)
        return flat([np.asarray(cell if known else [None] * count, kind) for cell, known, count in cells], kind)

    rows = trials[list(_OF_TRIAL)].iloc[np.repeat(np.arange(len(trials)), counts)].reset_index(drop=True)
    for name in ("round", "node", "parent", "depth", "position", "token_id", "accepted", "judged"):
        rows[name] = flat([shape[name] for shape in shapes], bool if name in ("accepted", "judged") else int)
    rows["text"] = noted("draft_texts", object)
    rows["kind"] = rows.text.map({text: kind_of(text) for text in rows.text.dropna().unique()})
    return rows.assign(**{name: noted(column, float) for name, column in _NOTED.items()})
