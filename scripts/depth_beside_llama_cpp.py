"""Plain decoding at a deep context, beside llama.cpp at the same depth and KV type.

    python scripts/depth_beside_llama_cpp.py MODEL.gguf LLAMA_CPP_BIN [DEPTH] [KV_TYPES] [ROUNDS]

Prefilling that far takes hours on a few cores, so both caches are synthetic: ours holds random rows, and llama.cpp's
is a short prompt's, repeated, in a session file. The file's layout is that of llama.cpp f5e6915, for a hybrid model.
"""

import io
import re
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

import mtp
from mtp.engine.decoding import Snapshot
from mtp.engine.generation import Generation
from mtp.engine.prefixes import Prefixes
from mtp_experiments.analysis.statistics import paired_ratio
from mtp_experiments.benchmarks.peers.processes import run_program
from mtp_experiments.reports.tables import with_interval

TOKENS = 48


def deepened(session: bytes, depth: int) -> bytes:
    """The session with `depth` cells."""
    source = io.BytesIO(session)

    def take(form: str) -> tuple[int, ...]:
        return struct.unpack("<" + form, source.read(struct.calcsize("<" + form)))

    magic, version, count = take("3I")
    tokens = np.resize(take(f"{count}i"), depth + 1).astype("<i4")
    architecture = source.read(take("I")[0])
    streams, cells = take("2I")
    meta = np.resize(np.reshape(take(f"{6 * cells}i"), (cells, 6)), (depth, 6)).astype("<i4")
    meta[:, [0, 2, 3]] = np.arange(depth)[:, None]  # the position, on each of M-RoPE's axes
    transposed, layers, *rotations = take("4I")
    assert (streams, transposed) == (1, 0)
    out = [struct.pack("<3I", magic, version, len(tokens)), tokens.tobytes(), struct.pack("<I", len(architecture))]
    out += [architecture, struct.pack("<2I", 1, depth), meta.tobytes(), struct.pack("<4I", 0, layers, *rotations)]
    for _ in range(2 * layers):
        kind, size = take("iQ")
        out += [struct.pack("<iQ", kind, size), (source.read(cells * size) * (depth // cells + 1))[: depth * size]]
    assert take("Ii") == (1, cells - 1)  # the recurrent state's one cell, and its position
    return b"".join([*out, struct.pack("<Ii", 1, depth - 1), source.read()])


def theirs(line: list[str], tokens: int) -> str:
    line = [*line, "-n", str(tokens), "-fa", "on", "-no-cnv", "--temp", "0", "--ignore-eos", "--no-display-prompt"]
    return run_program([*line, "-lm", "none"]).stderr  # in huge pages


class Deep(Prefixes):
    """Offers one snapshot, whose KV caches hold random rows."""

    def __init__(self, model: mtp.Model, depth: int) -> None:
        super().__init__(0)
        target, chance = model.target, np.random.default_rng(0)
        config, state = target.config, target.new_state()
        rows = chance.standard_normal((depth, config.kv_heads * config.head_size), np.float32)
        query = np.ones((1, 2 * config.heads * config.head_size), np.float32)
        for cache, recurrent in zip(state.layers, config.recurrent, strict=True):
            if not recurrent:
                target.ops.attention(cache, q=query, k=rows, v=rows)
        state.length = depth
        self._snapshot = Snapshot(state, None)

    def longest(self, prompt: object, images: object = ()) -> Snapshot:
        return self._snapshot


def main(path: str, programs: str, cells: str = "65536", kv_types: str = "f16,q8_0,q4_0", rounds: str = "3") -> None:
    depth = int(cells)
    for kv_type in kv_types.split(","):
        model, speeds = mtp.load(path, backend="cpu", kv_type=kv_type), []
        deep = Deep(model, depth)
        with tempfile.TemporaryDirectory() as scratch:
            session = Path(scratch, "session")
            line = [f"{programs}/llama-completion", "-m", path, "-t", str(model.ops.threads), "-c"]
            line += [str(depth + 256), "-ctk", kv_type, "-ctv", kv_type, "--prompt-cache", str(session)]
            theirs([*line, "-p", " ".join(map(str, range(60)))], 1)
            session.write_bytes(deepened(session.read_bytes(), depth))
            for _ in range(int(rounds)):
                log = theirs([*line, "--prompt-cache-ro", "-v"], TOKENS)
                assert f"prompt size of {depth + 1} tokens" in log and "replayed last token" in log
                generation = Generation(model, [1] * (depth + 1), block_size=1, max_tokens=TOKENS, ignore_eos=True)
                list(generation.prefill(deep))
                found = re.findall(r": +eval time.*?([\d.]+) tokens per second", log)
                speeds.append((generation.run().decode_tok_s, float(found[-1])))
        ours, peer = np.array(speeds).T
        ratio = with_interval(*paired_ratio(ours, peer, np.zeros(len(ours), int), np.arange(len(ours)))[:2])
        print(f"{kv_type} at {depth} (synthetic): {ours.mean():.1f} tok/s, llama.cpp {peer.mean():.1f}; ratio {ratio}")


if __name__ == "__main__":
    main(*sys.argv[1:])
