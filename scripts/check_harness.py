"""Two benchmarks of the harness itself. Run them on an idle machine.

python scripts/check_harness.py null      how often two identical live arms get an interval that holds 1
python scripts/check_harness.py report    the time that a report on 25,000 trials takes
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from mtp_experiments import run_sweep, summarize

RUNS, TRIALS = 20, 25_000


def null(scratch: Path) -> None:
    held = 0
    for seed in range(RUNS):
        trials = run_sweep(
            dtype="bfloat16", block_size=1, control=True, sample=6, max_tokens=64, seed=seed, out=scratch / str(seed)
        )
        low, high = summarize(trials).speedup_ci[1]
        held += low <= 1 <= high
        print(f"[{low:.3f}, {high:.3f}]")
    print(f"{held} of {RUNS} intervals hold 1")


def report(scratch: Path) -> None:
    """The trials are synthetic: copies of a small run's, as more prompts."""
    small = run_sweep(block_size=[2, 3, 4, 6], sample=4, max_tokens=128, out=scratch / "small")
    uncalibrated = small.assign(**{name: None for name in small if name.startswith("cost_")})
    copies = [uncalibrated.assign(prompt_index=small.prompt_index + 24 * n) for n in range(1, TRIALS // len(small))]
    pd.concat([small, *copies], ignore_index=True).to_parquet(scratch / "trials.parquet")
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("mtp-bench"), "report", scratch], check=True)
    print(f"{TRIALS:,} trials: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"null": null, "report": report}[sys.argv[1]](Path(folder))
