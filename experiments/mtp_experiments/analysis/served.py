"""The figures that only a server's arms have: latency under load, and speed beside another engine's."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .rounds import flat, listed
from .statistics import paired_ratio

_PERCENTILES = {50: 1, 90: 10, 99: 100}  # each with the requests that it needs
_PLACE = ["prompt_index", "turn", "repeat"]


def latency_figures(own: dict[str, NDArray[Any]]) -> dict[str, Any]:
    served = listed(own["load_ttft_s"])
    cold = served & ~(own["cached_tokens"].astype(float) > 0)
    times = {"ttft": flat(own["load_ttft_s"][cold], float), "tpot": flat(own["load_tpot_s"][served], float)}
    figures: dict[str, Any] = {
        f"{name}_p{rank}_ms": float(1e3 * np.percentile(values, rank)) if len(values) >= fewest else None
        for name, values in times.items()
        for rank, fewest in _PERCENTILES.items()
    }
    tokens, seconds = (own[name][served].astype(float).sum() for name in ("load_tokens", "load_s"))
    told = np.isfinite(rates := own["server_tok_s"].astype(float))
    decoded = own["completion_tokens"][told].astype(float) - 1
    return figures | {
        "requests": sum(map(len, own["load_ttft_s"][served])) or None,
        "total_tok_s": float(tokens / seconds) if seconds else None,
        "server_tok_s": float(decoded.sum() / (decoded / rates[told]).sum()) if told.any() else None,
        "remarks": dict(Counter(text for some in own["remarks"][listed(own["remarks"])] for text in some)),
    }


def rival_rows(trials: pd.DataFrame) -> list[dict[str, Any]]:
    """A row for each server's arm that has a rival, paired by prompt, turn and repeat."""
    timed = trials[(trials.status == "ok") & trials.decode_tok_s.notna()]
    theirs = timed[["arm", *_PLACE, "decode_tok_s", "text", "sitting"]].rename(columns={"arm": "rival"})
    rows = []
    for _, own in timed[timed.rival.notna()].groupby("arm_index"):
        if (pairs := own.merge(theirs, on=["rival", *_PLACE], suffixes=("", "_rival"))).empty:
            continue
        columns = (pairs[key].to_numpy() for key in ("decode_tok_s", "decode_tok_s_rival", "prompt_index", "repeat"))
        ratio, interval, _ = paired_ratio(*columns)
        rows.append(
            {"arm": own.arm.iloc[0], "rival": own.rival.iloc[0], "pairs": len(pairs)}
            | {"tok_s_ratio": ratio, "tok_s_ratio_ci": interval, "lossy": bool(own.lossy.any())}
            | {"identical": float((pairs.text.str.strip() == pairs.text_rival.str.strip()).mean())}
            | {"timed_apart": int((pairs.sitting != pairs.sitting_rival).sum())}
        )
    return rows
