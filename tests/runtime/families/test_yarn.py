"""YaRN against transformers."""

import numpy as np
import pytest

import mtp
import tiny
from environment import needs_mlx
from mtp.model import Model
from mtp.training.export import write_head
from mtp.training.initial import existing_weights
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.reference import ReferenceOps
from mtp_runtime.read.opening import open_checkpoint
from reference_head import ReferenceHead

IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 24).tolist()
BACKENDS = ["cpu"] if needs_mlx.args[0] else ["cpu", "mlx"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def with_yarn(source, target, settings):
    def change(config):
        config.get("text_config", config)["rope_parameters"] |= settings
        return config

    return tiny.rewritten(source, target, config=change)


@pytest.mark.parametrize("kind", ["dense", "granite"])  # part of a head is rotated; all of it, with scaled scores
def test_every_back_end_gives_its_logits(tiny_model, tmp_path, kind):
    folder = with_yarn(tiny_model(kind), tmp_path / "m", YARN)
    checkpoint, expected = open_checkpoint(folder), tiny.oracle_logits(folder, IDS)
    assert np.abs(expected - tiny.oracle_logits(tiny_model(kind), IDS)).max() > 2e-3
    for ops in (ReferenceOps(), *(make_ops(backend, "float32") for backend in BACKENDS)):
        np.testing.assert_allclose(Model(checkpoint, ops).logits(IDS), expected, atol=5e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_factor": 0.8},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0},
        {"beta_fast": 8, "beta_slow": 2},
        {"truncate": False},
        {"factor": None},
        {"factor": 1.0},
        {"original_max_position_embeddings": 4},
    ],
)
def test_each_of_its_settings(tiny_model, tmp_path, settings):
    folder = with_yarn(tiny_model("qwen3"), tmp_path / "m", YARN | settings)
    logits = mtp.load(folder, backend="cpu", dtype="float32").logits(IDS)
    np.testing.assert_allclose(logits, tiny.oracle_logits(folder, IDS), atol=5e-5)


def test_the_older_spelling_extends_the_context(tiny_model, tmp_path):
    older = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m", config=lambda config: config | older)
    model = mtp.load(folder, backend="cpu", dtype="float32")
    np.testing.assert_allclose(model.logits(IDS), tiny.oracle_logits(folder, IDS), atol=5e-5)
    assert model.checkpoint.config.context == 4 * tiny.COMMON["max_position_embeddings"]


@pytest.mark.slow
def test_the_head_has_it_too_also_when_written_by_training(tiny_model, tmp_path):
    folder = with_yarn(tiny_model("dense"), tmp_path / "m", YARN | {"attention_factor": 3.0})
    checkpoint = open_checkpoint(folder)
    weights = {name: weight.numpy() for name, weight in existing_weights(checkpoint.head, checkpoint.config).items()}
    write_head(tmp_path / "head", weights, checkpoint, "tiny", 3)
    reference = ReferenceHead(tiny.oracle(folder), {name[4:]: w for name, w in tiny.head_of(folder).items()})
    for head in (None, tmp_path / "head"):
        result = mtp.generate(mtp.load(folder, head=head, backend="cpu", dtype="float32"), IDS, max_tokens=6)
        assert result.round_drafts == reference.round_drafts(result)
    assert "YaRN factor is 4" in open_checkpoint(tiny_model("dense"), tmp_path / "head").warnings[0]
