"""Ratios from the rounds, and their tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtp.terminal import print_table, printable
from mtp_runtime.checkpoint import SYNTHETIC_NOTICE

from ...analysis.statistics import ratio_interval
from ...reports.tables import figure, with_interval
from ...running.hardware import machine
from .comparison import Plan, Rounds
from .engines import OURS, Measurement
from .processes import HUGE_PAGES

FORMAT_VERSION = 1
_RATIOS = ("plain_ratio", "mtp_ratio", "prefill_ratio")


def _mean(values: Sequence[float | None]) -> float | None:
    return None if None in values else float(np.mean(np.array(values, float)))


def _ratio(name: str, tops: Sequence[float | None], bottoms: Sequence[float | None]) -> dict[str, Any]:
    """A ratio and its interval, paired by round."""
    value, interval = ratio_interval(
        [np.log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True) if top and bottom]
    )
    return {name: value, f"{name}_ci": interval}


class _Series:
    """One engine's figures, a value for each round."""

    def __init__(self, measurements: list[Measurement], drafts: int) -> None:
        self.measurements = measurements
        self.drafts = drafts
        self.plain, self.mtp = self.decode(0, "tok_s"), self.decode(drafts or None, "tok_s")
        self.best = self.mtp if (_mean(self.mtp) or 0) > (_mean(self.plain) or 0) else self.plain
        self.prefill = self.overall("prefill_tok_s")

    def decode(self, drafts: int | None, key: str) -> list[Any]:
        return [measurement["decode"].get(str(drafts), {}).get(key) for measurement in self.measurements]

    def overall(self, key: str) -> list[Any]:
        return [measurement.get(key) for measurement in self.measurements]

    def summary(self) -> dict[str, Any]:
        accepted, drafted = (_mean(self.decode(self.drafts, key)) for key in ("accepted", "drafted"))
        return {
            "version": self.overall("version")[0],
            "plain_tok_s": _mean(self.plain),
            "mtp_tok_s": _mean(self.mtp),
            "drafts": self.drafts or None,
            "acceptance_rate": (accepted or 0) / drafted if drafted else None,
            "distinct_experts": _mean(self.decode(self.drafts, "distinct_experts")),
            "prefill_tok_s": _mean(self.prefill),
            "huge_page_share": _mean(self.overall("huge_page_share")),
            "flags": self.overall("flags")[0],
            "rounds": self.measurements,
        }


def figures(plan: Plan, rounds: Rounds) -> dict[str, Any]:
    """The report. Each top-level ratio is against the peer that is fastest at that."""
    series = {name: _Series(found, rounds.best_drafts[name]) for name, found in rounds.measurements.items()}
    engines, ours = {name: each.summary() for name, each in series.items()}, series.pop(OURS)
    for name, peer in series.items():
        engines[name] |= _ratio("plain_ratio", ours.plain, peer.plain) | _ratio("mtp_ratio", ours.mtp, peer.best)
        engines[name] |= _ratio("prefill_ratio", ours.prefill, peer.prefill)
    fastest = {}
    for ratio, row in zip(_RATIOS, ("plain", "best", "prefill"), strict=True):
        speeds = {name: _mean(getattr(peer, row)) or 0 for name, peer in series.items()}
        fastest[ratio] = max(speeds, key=speeds.__getitem__, default=None)
    return {
        "format_version": FORMAT_VERSION,
        "model": plan.name,
        "synthetic": plan.checkpoint.synthetic,
        "machine": machine(),
        "backend": plan.task.backend,
        "simd": ours.overall("simd")[0],
        "threads": plan.task.threads,
        "sampling": dict(plan.task.sampling),
        "peer": fastest["mtp_ratio"],
        "fastest": fastest,
        **{key: engines[peer][key] if peer else None for name, peer in fastest.items() for key in (name, f"{name}_ci")},
        "bandwidth_gb_s": float(np.mean(rounds.bandwidths)) / 1e9,
        **_ratio("bandwidth_share", ours.decode(0, "bytes_s"), rounds.bandwidths),
        **_ratio("speedup", ours.mtp, ours.plain),
        "first_token_s": _mean(ours.overall("first_token_s")),
        "peak_rss_mb": max(ours.overall("peak_rss_mb")),
        "weights_mb": sum(array.nbytes for array in plan.checkpoint.stored.values()) / 1e6,
        "engines": engines,
        "skipped": plan.skipped,
    }


def show(report: dict[str, Any]) -> None:
    print(printable("{model} on {backend} ({simd}), {threads} threads; {machine}".format(**report)))
    print(", ".join(f"{name} {value}" for name, value in report["sampling"].items()) or "greedy", end="\n\n")
    forms = {
        "plain_tok_s": ".2f",
        "mtp_tok_s": ".2f",
        "drafts": "d",
        "acceptance_rate": ".2f",
        "distinct_experts": ".1f",
        "prefill_tok_s": ".1f",
        "huge_page_share": ".0%",
    }
    header = (
        "engine",
        "plain tok/s",
        "MTP tok/s",
        "drafts",
        "accept rate",
        "experts/block",
        "prefill tok/s",
        "in huge pages",
    )
    rows = [
        (name, *(figure(found[key], form) for key, form in forms.items())) for name, found in report["engines"].items()
    ]
    print_table([header, *rows], right_from=1)

    peers = {name: found for name, found in report["engines"].items() if name != OURS}
    if peers:
        print()
        ratios = [
            (name, *(with_interval(found[key], found[f"{key}_ci"]) for key in _RATIOS)) for name, found in peers.items()
        ]
        if len(peers) > 1:
            ratios.append(("the fastest", *(with_interval(report[key], report[f"{key}_ci"]) for key in _RATIOS)))
        print_table([("ours / theirs [95%]", "plain", "our MTP / their best", "prefill"), *ratios], right_from=1)
    print()
    share, speedup = (with_interval(report[key], report[f"{key}_ci"]) for key in ("bandwidth_share", "speedup"))
    print_table(
        [
            ("our MTP / our plain", speedup),
            ("plain bytes per second / bandwidth", f"{share} of {report['bandwidth_gb_s']:.1f} GB/s"),
            ("process start to first token", f"{report['first_token_s']:.1f} s"),
            ("peak resident memory", f"{report['peak_rss_mb']:.0f} MB, for {report['weights_mb']:.0f} MB of weights"),
        ],
        header=False,
    )
    for name, found in peers.items():
        if flags := found["flags"]:
            print(
                f"{name} ran with GLIBC_TUNABLES={HUGE_PAGES}; decoding: {flags['decode']}; prefill: {flags['prefill']}"
            )
            if report["sampling"]:
                print(f"{name}'s plain speed is llama-bench's, which does not sample")
    for name, reason in report["skipped"].items():
        print(printable(f"{name} was not measured: {reason}"))
    if report["synthetic"]:
        print(f"Note: {SYNTHETIC_NOTICE}.")
