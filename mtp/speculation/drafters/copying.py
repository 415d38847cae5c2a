"""Lookup beside a predictor: what the text has said before makes a token likelier."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ...predictors import Path, Prediction
from ..contracts import Context, Draft
from ..sampling import all_ids, softmax_weights
from .lookup import LookupDrafter

_SURE = 0.75  # a copy that is this confident is not worth asking the predictor about


def _mixed(context: Context, path: Path, prediction: Prediction, copies: Sequence[Draft]) -> Iterator[Draft]:
    """The predictor's drafts, once each copy has taken a share of its probability."""
    ids, logits = prediction.logits()
    if copies and np.isfinite(logits.max()):
        tokens, shares = np.array([c.token for c in copies], np.int32), np.array([c.confidence**2 for c in copies])
        listed = all_ids(context.vocabulary) if ids is None else ids
        if ids is not None:
            ids = np.union1d(ids, tokens)
            widened = np.full(len(ids), -np.inf, np.float32)
            widened[np.searchsorted(ids, listed)] = logits
            listed, logits = ids, widened
        places, logits = np.searchsorted(listed, tokens), logits.copy()
        total = logits.max() + np.log(softmax_weights(logits).sum())
        logits[places] = np.logaddexp(logits[places], total + np.log(shares / (1 - shares.sum())))
    yield from context.alternatives(logits, path, ids)


def branch_with_copies(
    context: Context,
    paths: Sequence[Path],
    lookup: LookupDrafter,
    predict: Callable[[Context, Sequence[Path]], Sequence[Prediction]],
) -> list[Iterable[Draft]]:
    copies = dict(zip(paths, lookup.branch(context, paths), strict=True))
    open_paths = [path for path, drafts in copies.items() if not drafts or drafts[0].confidence < _SURE]
    predicted = dict(zip(open_paths, predict(context, open_paths), strict=True)) if open_paths else {}
    return [_mixed(context, path, predicted[path], own) if path in predicted else own for path, own in copies.items()]
