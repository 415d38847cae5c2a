"""KL divergence from float32 on the same GGUF weights: ours beside llama.cpp's.

python scripts/kl_beside_llama_cpp.py MODEL.gguf TEXT LLAMA_CPP_DIR

Both are scored against one reference: llama.cpp on the weights expanded to float32, with a float32 cache.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import mtp

CONTEXT, CHUNKS = 256, 4


def our_divergence(model: str, reference: Path) -> float:
    """As llama-perplexity scores: the second half of each chunk, over tokens likelier than e^-16."""
    vocabulary = int(np.fromfile(reference, np.int32, 1, offset=12)[0])
    tokens = np.fromfile(reference, np.int32, CONTEXT * CHUNKS, offset=20).reshape(CHUNKS, CONTEXT)
    rows = np.fromfile(reference, np.uint16, offset=20 + tokens.nbytes).reshape(CHUNKS * (CONTEXT // 2 - 1), -1)
    scale, least = rows[:, :4].copy().view(np.float32).T
    wanted = rows[:, 4 : 4 + vocabulary] * scale[:, None] + least[:, None]
    loaded = mtp.load(model, backend="cpu")
    found = log_softmax(np.concatenate([loaded.logits(chunk)[CONTEXT // 2 : -1] for chunk in tokens]), axis=-1)
    return float(np.where(wanted > -16, np.exp(wanted) * (wanted - found), 0).sum(-1).mean())


def main(model: str, text: str, programs: str) -> None:
    def run(program: str, *flags: object) -> str:
        done = subprocess.run([f"{programs}/{program}", *map(str, flags)], capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory() as scratch:
        expanded, reference = Path(scratch, "f32.gguf"), Path(scratch, "logits")
        run("llama-quantize", "--allow-requantize", model, expanded, "F32")
        common = ("-f", text, "-c", CONTEXT, "--chunks", CHUNKS, "--kl-divergence-base", reference)
        run("llama-perplexity", "-m", expanded, *common, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        theirs = float(
            re.findall(r"Mean +KLD: +(\S+)", run("llama-perplexity", "-m", model, *common, "--kl-divergence"))[0]
        )
        ours = our_divergence(model, reference)
    print(f"KL from float32: ours {ours:.6f}, llama.cpp {theirs:.6f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
