"""Matrix products on synthetic weights that exceed the cache, beside a plain read of the same bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import numpy as np

from mtp import MtpError
from mtp_kernels.bandwidth import POOL_BYTES, byte_pool, native_ops, seconds
from mtp_kernels.weights import AFFINE_BITS, FLOAT_TYPES, PACKED_GGUF_TYPES, Weight

from ..analysis.statistics import ratio_interval
from ..reports.tables import with_interval
from ..running.hardware import machine

ROWS, COLUMNS = 8192, 2048
ENCODINGS = (*FLOAT_TYPES, *(f"affine{bits}" for bits in AFFINE_BITS), *PACKED_GGUF_TYPES)
_GROUP = 64
_BLOCKS = {"three_rows_cost": 3, "four_rows_cost": 4, "eight_rows_cost": 8}


def _matrices(pool: Any, encoding: str) -> list[Weight]:
    """As many as the pool holds, side by side."""
    if encoding in FLOAT_TYPES:
        return [Weight.of(part) for part in pool.view(FLOAT_TYPES[encoding]).reshape(-1, ROWS, COLUMNS)]
    if encoding in PACKED_GGUF_TYPES:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
        widths = [COLUMNS // weights * size]
    else:
        widths = [COLUMNS * int(encoding[-1]) // 8, 2 * COLUMNS // _GROUP, 2 * COLUMNS // _GROUP]
    each, found = ROWS * sum(widths), []
    for start in range(0, pool.size - each + 1, each):
        data, *floats = (
            part.reshape(ROWS, -1)
            for part in np.split(pool[start : start + each], ROWS * np.cumsum(widths[:-1], dtype=int))
        )
        found.append(Weight(encoding, COLUMNS, data, *(part.view(np.float16) for part in floats)))
    return found


def measure(
    names: str, simd: str | None, threads: int | None, repeats: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    known = {name.lower(): name for name in ENCODINGS}
    wanted = list(known) if names == "all" else [name.strip().lower() for name in names.split(",")]
    if unknown := [name for name in wanted if name not in known]:
        raise MtpError(f"unknown encoding {unknown[0]!r}; use all, or some of {', '.join(ENCODINGS)}")
    ops, pool = native_ops(threads, simd), byte_pool()
    x = ops.activations(np.random.default_rng(0).standard_normal((8, COLUMNS), np.float32))

    def multiply(handles: list[Any], rows: int) -> None:
        for handle in handles:
            ops.linear(x[:rows], handle)

    products, bandwidths = [], []
    for index, name in enumerate(wanted):
        weights = _matrices(pool, known[name])
        handles, size = [ops.matrix(weight) for weight in weights], sum(weight.nbytes for weight in weights)
        works = [partial(ops.read_all, pool[:size]), *(partial(multiply, handles, n) for n in (1, *_BLOCKS.values()))]
        passes = []
        for done in range(repeats + 1):
            passes.append([seconds(work) for work in works])
            progress(index * (repeats + 1) + done + 1, len(wanted) * (repeats + 1))
        read, one, *several = np.array(passes[1:]).T
        share, share_ci = ratio_interval(list(np.log(read / one)))
        costs: dict[str, Any] = {}
        for key, times in zip(_BLOCKS, several, strict=True):
            costs[key], costs[f"{key}_ci"] = ratio_interval(list(np.log(times / one)))
        bandwidths += list(size / read / 1e9)
        products.append(
            {
                "encoding": known[name],
                "gb_s": float(size / np.median(one) / 1e9),
                "bandwidth_share": share,
                "bandwidth_share_ci": share_ci,
                **costs,
            }
        )
    where = {"simd": ops.simd, "threads": ops.threads, "machine": machine()}
    return {**where, "synthetic": True, "bandwidth_gb_s": float(np.median(bandwidths)), "products": products}


def heading(report: dict[str, Any]) -> str:
    return (
        "{machine}: {simd}, {threads} threads, reading {bandwidth_gb_s:.1f} GB/s\n".format(**report)
        + f"Synthetic {ROWS} x {COLUMNS} matrices, {POOL_BYTES // 2**30} GiB a pass; 95% intervals over passes\n"
    )


def table_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = [
        (
            p["encoding"],
            f"{p['gb_s']:.1f}",
            *(with_interval(p[k], p[f"{k}_ci"]) for k in ("bandwidth_share", *_BLOCKS)),
        )
        for p in report["products"]
    ]
    return [("encoding", "GB/s", "share of bandwidth", *(f"{n} rows / 1" for n in _BLOCKS.values())), *rows]
