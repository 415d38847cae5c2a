import numpy as np

import mtp
import tiny
from mtp.model import DEMO
from mtp_runtime.read.opening import open_checkpoint


def test_it_is_small_and_suits_metal():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) <= 25e6
    checkpoint = open_checkpoint(DEMO)
    assert (checkpoint.dtype, checkpoint.config.gated_delta.key_size % 32, checkpoint.warnings) == ("bfloat16", 0, [])


def test_transformers_loads_it_and_agrees():
    model = mtp.load(backend="cpu", dtype="float32")
    result = mtp.generate(model, "Explain: what a module is", max_tokens=24)
    ids = result.prompt_ids + result.token_ids
    expected = tiny.oracle_logits(DEMO, ids)
    np.testing.assert_allclose(model.logits(ids), expected, atol=2e-4)
    assert expected.argmax(-1)[len(result.prompt_ids) - 1 : -1].tolist() == result.token_ids
