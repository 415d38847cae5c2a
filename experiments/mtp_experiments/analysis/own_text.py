"""How far a drafting arm is from its own target, along the text that the arm wrote. The unit is nats a token."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .rounds import flat, listed
from .statistics import by_prompt, pooled

_SHARES = np.linspace(0, 1, 101)
_EVIDENCE = 4.8  # nats in all: a likelihood-ratio test at 0.1%, one-sided


def _leaning(target: NDArray[Any], drafter: NDArray[Any]) -> NDArray[Any]:
    """Each token's log likelihood ratio of the best mixture of drafter and target, to the target alone.

    A verifier's distribution has no closed form. But over the arm's text, the mean log ratio of any distribution to
    the target's is at most KL(arm, target). It is that KL if every draft is accepted, and 0 for a lossless arm.
    """
    ratios = np.where(np.isnan(drafter), 1, drafter / np.maximum(target, np.finfo(np.float32).tiny))

    def logs(share: float) -> NDArray[Any]:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(1 - share + share * ratios))

    best = logs(max(_SHARES, key=lambda share: logs(share).sum()))
    return best if best.sum() > _EVIDENCE else np.zeros(len(best))


def own_text_figures(own: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """Nothing, unless some of an arm's trials have the notes of the token pass.

    A greedy choice is certain, so its KL from the model's distribution is its surprisal. The figure is what that has
    beyond plain decoding's. What an expert budget does to the distribution itself is added to that.
    """
    if not (noted := listed(own["token_regret"])).any():
        return {}
    regret = flat(own["token_regret"][noted], float)
    target, drafter = (flat(own[f"token_{name}probability"][noted], float) for name in ("", "draft_"))
    prompts = np.repeat(own["prompt_index"][noted], list(map(len, own["token_regret"][noted])))
    losses, agrees = _leaning(target, drafter) if len(target) else regret, regret == 0
    if listed(own["token_budget_kl"]).any():
        losses = losses + flat(own["token_budget_kl"][noted], float)
        agrees &= flat(own["token_budget_same"][noted], bool)
    totals, counts = by_prompt(prompts, losses, np.ones(len(regret)))
    kl, interval = pooled(totals, counts, 0)
    agreement = None if len(target) else float(np.mean(agrees))
    return {"quality_tokens": len(regret), "kl": kl, "kl_ci": interval, "top1_agreement": agreement}
