"""The rate at which streaming reads experts, beside the disk's for random reads of that size. It needs Linux.

    python scripts/stream_beside_disk.py MODEL [SLOTS] [ROUNDS]

Both bypass the file cache. Streaming's rate is over all of its time, computing included.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import mtp
from mtp_experiments.analysis.statistics import paired_ratio
from mtp_experiments.reports.tables import with_interval
from mtp_runtime.checkpoint import is_routed
from mtp_runtime.pages import place_of
from mtp_runtime.streaming.files import ALIGNMENT, aligned_bytes

READERS, SECONDS = 16, 3


def disk_rate(path: str, size: int) -> float:
    descriptor, began = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    blocks = (os.fstat(descriptor).st_size - size) // ALIGNMENT

    def read(_: int) -> int:
        buffer, chance, total = aligned_bytes(size + -size % ALIGNMENT), np.random.default_rng(), 0
        while time.perf_counter() - began < SECONDS:
            total += os.preadv(descriptor, [buffer.data], int(chance.integers(blocks)) * ALIGNMENT)
        return total

    with ThreadPoolExecutor(READERS) as pool:
        total = sum(pool.map(read, range(READERS)))
    os.close(descriptor)
    return total / (time.perf_counter() - began)


def main(name: str, slots: str = "16", rounds: str = "4") -> None:
    model, rates = mtp.load(name, backend="cpu", expert_cache=slots, file_cache=False), []
    matrix = next(w.data if w.data.ndim == 2 else w.data[0] for n, w in model.checkpoint.weights() if is_routed(n))
    place = place_of(matrix)
    assert place
    for number in range(int(rounds)):
        found = [disk_rate(place.path, matrix.nbytes)]
        for block_size in (1, 3):
            result = mtp.generate(model, [number + 1], block_size=block_size, max_tokens=16, ignore_eos=True)
            found.append((result.expert_bytes or 0) / result.decode_s)
        result = mtp.generate(model, range(number, 48 * 97, 97), block_size=1, max_tokens=1)
        rates.append([*found, (result.prefill_expert_bytes or 0) / result.prefill_s])
    disk, *streaming = np.array(rates).T
    print(f"disk: {disk.mean() / 1e9:.2f} GB/s in reads of {matrix.nbytes / 1e3:.0f} kB, {READERS} at a time")
    for label, rate in zip(("plain decoding", "block 3", "prefill of 48"), streaming, strict=True):
        share = with_interval(*paired_ratio(rate, disk, np.zeros(len(rate), int), np.arange(len(rate)))[:2])
        print(f"{label}: {rate.mean() / 1e9:.2f} GB/s, {share} of the disk's")


if __name__ == "__main__":
    main(*sys.argv[1:])
