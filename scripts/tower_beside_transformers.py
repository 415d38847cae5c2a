"""Times a seeded vision tower of the 35B-A3B's shape on one image, beside transformers' on the same threads.

Both get pixels and give the rows for the trunk. transformers runs in each float type and form of attention that is
named, once, and its fastest then takes turns with ours. It needs torch.
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from mtp_kernels.backends import make_ops
from mtp_kernels.weights import FLOAT_TYPES, Weight
from mtp_runtime.vision.config import Preprocessing, TowerConfig, Vision
from mtp_runtime.vision.tower import Tower


def seeded(blocks: int) -> Any:
    config = transformers.Qwen3_5VisionConfig(depth=blocks, out_hidden_size=2048)
    with torch.device("meta"):
        shapes = transformers.Qwen3_5VisionModel(config)
    torch.manual_seed(0)
    weights = {
        name: (0.02 * torch.randn(weight.shape) + ("norm" in name and name.endswith("weight"))).bfloat16()
        for name, weight in shapes.named_parameters()
    }
    return transformers.Qwen3_5VisionModel.from_pretrained(None, config=config, state_dict=weights, dtype="bfloat16")


def ours(model: Any, dtype: str, threads: int, pixels: Any) -> Callable[[], Any]:
    config = TowerConfig(model.config.depth, 1152, 16, 4304, 2048, patch=16, frames=2, merge=2, table_side=48)
    stored = {name: w.view(torch.int16).numpy().view(FLOAT_TYPES["bfloat16"]) for name, w in model.state_dict().items()}
    tensors = {name: Weight.of(stored[name].reshape(shape)) for name, shape in config.shapes().items()}
    tower = Tower(make_ops("cpu", dtype, threads), Vision(Path(), config, tensors, Preprocessing(), 0, ()))

    def steps() -> Any:
        yield (yield from tower.encode(pixels))

    return lambda: deque(steps(), 1)[0]


def timed(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--side", type=int, default=448)
    parser.add_argument("--blocks", type=int, default=27)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="bfloat16", help="of our activations")
    parser.add_argument("--theirs", nargs="+", default=["bfloat16/sdpa", "bfloat16/eager", "float32/sdpa"])
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    pixels = np.random.default_rng(0).integers(0, 256, (flags.side, flags.side, 3), np.uint8)
    processor = Qwen2VLImageProcessorPil(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, do_resize=False)
    model = seeded(flags.blocks)
    own = ours(model, flags.dtype, flags.threads, pixels)

    def use(form: str) -> None:
        dtype, attention = form.split("/")
        for weight in model.parameters():  # RoPE's buffers stay in float32, as when it is loaded
            weight.data = weight.data.to(getattr(torch, dtype))
        model.set_attn_implementation(attention)

    @torch.inference_mode()
    def theirs() -> Any:
        inputs = processor(pixels, return_tensors="pt")
        return model(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output.float().numpy()

    found, wanted = own(), theirs()  # which also warms both up
    print(f"relative difference of the rows: {np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.1e}")
    trials = {}
    for form in flags.theirs:
        use(form)
        trials[form] = timed(theirs)
        print(f"transformers, {form}: {trials[form]:.2f} s")
    use(best := min(trials, key=trials.__getitem__))
    pairs = [(timed(own), timed(theirs)) for _ in range(flags.rounds)]
    for name, times in zip((f"ours, {flags.dtype}", f"transformers, {best}"), zip(*pairs, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"median ratio of their time to ours: {statistics.median(b / a for a, b in pairs):.2f}; synthetic weights")


if __name__ == "__main__":
    main()
