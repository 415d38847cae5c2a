"""The `mlx` back end's counts, held to their targets beside mlx-lm and mlx-vlm. No time is asserted."""

import json
import subprocess
import sys

import pytest

from environment import needs_mlx

mx = pytest.importorskip("mlx.core")

from mtp.tools.synth.small import NARROW, write_small  # noqa: E402
from mtp_experiments.benchmarks.counts import measures  # noqa: E402
from mtp_experiments.benchmarks.counts.meter import Meter  # noqa: E402
from mtp_experiments.benchmarks.counts.report import SAMPLED  # noqa: E402
from mtp_experiments.benchmarks.mlx_engines import MlxLm, MlxVlm  # noqa: E402

pytestmark = [needs_mlx, pytest.mark.filterwarnings("ignore:this model is a synthetic")]
STYLES = pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """With a tenth of the real layers, so that sampling is ten times its real share of the nodes."""
    return str(write_small(tmp_path_factory.mktemp("counts") / "model", **NARROW, num_hidden_layers=4))


def test_the_meter_counts_each_node_once_and_only_the_reads_that_idle_the_device():
    meter, x = Meter(), mx.array([1.0, 2.0])
    with meter.attached():
        mx.async_eval(first := mx.exp(x))
        mx.async_eval(second := mx.log(first))
        first.tolist()
        assert meter.read()[:2] == (2, 0)
        second.tolist()
        assert meter.read()[:2] == (2, 1)
        assert second.sum().item() and meter.read().stalls == 2


@STYLES
@pytest.mark.slow
def test_plain_decoding_never_waits_and_has_no_more_nodes_than_mlx_lms(stand_in, sampling):
    ours, theirs = (measures.per_step(engine(stand_in), 0, sampling, 3) for engine in (measures.Ours, MlxLm))
    assert ours["reads"] == theirs["reads"] == 0 and 500 < ours["nodes"] <= theirs["nodes"]


@pytest.mark.parametrize(
    ("sampling", "verifier"),
    [({}, "coupled"), (SAMPLED, "coupled"), (SAMPLED | {"presence_penalty": 1}, "rejection"), (SAMPLED, "block")],
)
@pytest.mark.slow
def test_a_round_waits_once_and_a_token_never(stand_in, sampling, verifier):
    ours = measures.Ours(stand_in, verifier=verifier)
    assert [measures.per_step(ours, drafts, sampling, 2)["reads"] for drafts in (0, 2)] == [0, 1]


@STYLES
@pytest.mark.thorough
def test_a_round_has_fewer_nodes_than_mlx_vlms(tmp_path, sampling):
    """The target is for the real 40 layers. With 4, where the head is much of a round, ours has about 0.95."""
    pytest.importorskip("mlx_vlm")
    stand_in = str(write_small(tmp_path / "model", **NARROW))
    ours, theirs = (
        measures.per_step(e, 2, sampling, 8) for e in (measures.Ours(stand_in), MlxVlm(stand_in, None, True))
    )
    assert ours["nodes"] <= 0.9 * theirs["nodes"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems drop released pages only when memory is short")
def test_loading_takes_little_more_than_the_weights(tmp_path):
    changes = {"num_hidden_layers": 4, "hidden_size": 512, "num_experts": 64, "moe_intermediate_size": 512}
    model = write_small(tmp_path / "model", **NARROW | changes)
    request = json.dumps({"measure": "loading", "name": "mtp-bench", "model": str(model)})
    done = subprocess.run([sys.executable, "-m", measures.__name__], input=request, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert found["weights_mb"] > 100 and 0.95 < found["loading_share"] <= 1.15


@pytest.mark.thorough
def test_the_command(command, stand_in, tiny_model):
    outcome = command("mtp-bench", "counts", "--model", stand_in, "--steps", 2, "--repeats", 2, "--kv-tokens", 4)
    lines = [line for line in outcome.out.splitlines() if line.startswith(("blocking", "nodes a token", "largest"))]
    assert len(lines) == 14 and all(line.endswith("ok") for line in lines) and "synthetic" in outcome.out
    assert "with an MTP head" in command("mtp-bench", "counts", "--model", tiny_model("llama")).error
