"""Drafts against a head that is made of transformers' layers."""

import pytest

import mtp
import tiny
from environment import BACKENDS
from mtp.model import DEMO
from reference_head import ReferenceHead


def reference(folder):
    tensors = {name.removeprefix("mtp."): weight for name, weight in tiny.head_of(folder).items()}
    return ReferenceHead(tiny.oracle(folder), tensors)


def test_the_demos_drafts_after_every_number_accepted():
    model = mtp.load(backend="cpu", dtype="float32")
    result = mtp.generate(model, "Explain: sockets", block_size=3, max_tokens=96)
    assert result.round_drafts == reference(DEMO).round_drafts(result)
    assert set(result.round_accepted) == {0, 1, 2}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["moe", "dense", "qwen3_next"])
def test_each_familys_drafts(tiny_model, kind, backend):
    model = mtp.load(tiny_model(kind), backend=backend, dtype="float32")
    result = mtp.generate(model, list(range(40, 60)), block_size=4, max_tokens=8, prefill_chunk=7)
    assert result.round_drafts == reference(tiny_model(kind)).round_drafts(result) and result.drafted > 10
