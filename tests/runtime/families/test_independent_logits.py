"""The trunk against transformers and mlx-lm."""

import numpy as np
import pytest

import mtp
import tiny
from environment import BACKENDS, needs_mlx
from mtp.model import Model
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.weights import round_to
from mtp_runtime.read.opening import open_checkpoint
from weights import relative_error

IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 70).tolist()
MIXTURES = ["granite", "qwen3_moe", "qwen3_moe_mixed", "qwen3_next"]


def mlx_lm_logits(folder):
    import mlx.core as mx
    import mlx_lm

    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


@pytest.mark.parametrize("backend", [*BACKENDS, "numpy"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_float32_logits_equal_transformers(tiny_model, kind, backend):
    folder = tiny_model(kind)
    ops = ReferenceOps() if backend == "numpy" else make_ops(backend, "float32")
    np.testing.assert_allclose(
        Model(open_checkpoint(folder), ops).logits(IDS), tiny.oracle_logits(folder, IDS), atol=2e-4
    )


@pytest.mark.parametrize("kind", MIXTURES)
def test_mixtures_open_under_their_published_names_and_stream(tiny_model, tmp_path, kind):
    folder = tiny.published(tiny_model(kind), tmp_path / "published")
    assert not any("gate_up_proj" in name for name in tiny.tensors_of(folder))
    models = (mtp.load(folder, backend="cpu", dtype="float32", expert_cache=slots) for slots in (None, 3))
    whole, streamed = (model.logits(IDS) for model in models)
    np.testing.assert_allclose(whole, tiny.oracle_logits(folder, IDS), atol=2e-4)
    assert np.array_equal(whole, streamed)


@needs_mlx
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", MIXTURES)
def test_mixtures_open_as_mlx_lm_converts_them(tiny_model, tmp_path, kind, backend):
    import mlx_lm

    source = tiny.published(tiny_model(kind), tmp_path / "published")
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, q_group_size=32, q_bits=8)
    logits = mtp.load(tmp_path / "mlx", backend=backend, dtype="float32").logits(IDS)
    np.testing.assert_allclose(logits, mlx_lm_logits(tmp_path / "mlx"), atol=3e-4)


@needs_mlx
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mixed_precision_conversion_by_mlx_lm_gives_its_logits(tiny_model, tmp_path, backend):
    import mlx_lm

    def mix(path, module):
        return {"bits": (2, 3, 4, 5, 6, 8)[sum(path.encode()) % 6], "group_size": 64 if "gate_proj" in path else 32}

    mlx_lm.convert(str(tiny_model()), str(tmp_path / "mixed"), quantize=True, q_group_size=32, quant_predicate=mix)
    assert len({weight.encoding for _, weight in open_checkpoint(tmp_path / "mixed").weights() if weight.group}) == 6
    logits = mtp.load(tmp_path / "mixed", backend=backend, dtype="float32").logits(IDS)
    np.testing.assert_allclose(logits, mlx_lm_logits(tmp_path / "mixed"), atol=3e-4)


@needs_mlx
@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        *(("moe", b) for b in (None, 2, 3, 4, 5, 6, 8)),
        ("dense", 4),
        ("llama", 4),
        ("qwen2", 8),
        *((kind, 8) for kind in MIXTURES),
    ],
)
def test_mlx_lm_loads_what_convert_writes(tiny_model, kind, bits):
    folder = tiny_model(kind, bits, "mlx")
    model = mtp.load(folder, backend="cpu", dtype="float32")
    assert model.has_head == (kind in ("moe", "dense", "qwen3_next"))
    np.testing.assert_allclose(model.logits(IDS), mlx_lm_logits(folder), atol=3e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.1), ("float16", 0.05)])
def test_native_precision_is_near_float32(tiny_model, backend, bits, dtype, limit):
    folder = tiny_model("dense", bits, dtype=None if dtype == "bfloat16" else dtype)
    model = mtp.load(folder, backend=backend)
    assert model.dtype == dtype
    assert (
        1e-5 < relative_error(model.logits(IDS), mtp.load(folder, backend="cpu", dtype="float32").logits(IDS)) < limit
    )


class Watched:
    """A back end that records what each layer hands on."""

    def __init__(self, ops):
        self.ops, self.seen = ops, []

    def __getattr__(self, name):
        return getattr(self.ops, name)

    def record(self, forward):
        return None  # so that it sees arrays

    def add_norm(self, x, delta, gamma, eps):
        result = self.ops.add_norm(x, delta, gamma, eps)
        self.seen += [delta, *result]
        return result


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_layer_keeps_the_checkpoints_float_type(tiny_model, backend, bits, dtype):
    checkpoint = open_checkpoint(tiny_model("moe", bits, dtype=None if dtype == "bfloat16" else dtype))
    ops = Watched(make_ops(backend, checkpoint.dtype))
    mtp.generate(Model(checkpoint, ops), IDS[:5], max_tokens=4)
    assert len(ops.seen) > 6 * 5
    for x in ops.seen:
        values = ops.read_floats(x)
        assert np.array_equal(values, round_to(values, dtype))
        assert backend == "cpu" or str(x.dtype) == f"mlx.core.{dtype}"
