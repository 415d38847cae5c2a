"""The folders of those heads: what is read from them, what is refused, and converting and probing them."""

import contextlib
import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mtp
import tiny
from mtp.head import make_head
from mtp.model import instantiate, resolve
from mtp.predictors import predictor_of
from mtp_runtime.keys import Keys
from mtp_runtime.read.drafter_folder import read_design
from mtp_runtime.read.opening import open_checkpoint
from tapped_heads import CONFIGS, KINDS, drafted


@pytest.mark.parametrize("name", CONFIGS)
def test_inspect_names_the_kind_and_taps_of_each_layout(command, tiny_model, head_folder, name):
    report = command("mtp", "inspect", tiny_model(), "--head", head_folder(name), "--context", 9, "--json").json
    taps = [0, 1, 2] if name.startswith("eagle3") else [0, 2]
    assert (report["head_kind"], report["head_design"]["taps"], report["warnings"]) == (name.split("-")[0], taps, [])
    assert report["head_design"]["trained_drafts"] == (None if name.startswith("eagle3") else 3)


@pytest.mark.parametrize(
    ("name", "changes", "taps"),
    [
        ("dflash", {"dflash_config": {"mask_token_id": 1}, "num_hidden_layers": 5}, (1, 9, 17, 25, 33)),
        ("dflash", {"dflash_config": {"mask_token_id": 1}, "num_hidden_layers": 1}, (18,)),
        ("eagle3", {"eagle_config": None}, (1, 17, 32)),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": None}, (1, 17, 32)),
    ],
)
def test_the_default_taps_of_36_layers(name, changes, taps):
    content = CONFIGS[name] | changes | {"num_target_layers": None}
    assert read_design(Keys(content, Path()), 36)[0].taps == taps


def nested(**changes):
    return lambda config: config | {"dflash_config": config["dflash_config"] | changes}


def top(**changes):
    return lambda config: config | changes


def without(name):
    return lambda tensors: {key: weight for key, weight in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("dflash", nested(projector_type="domino"), None, "projector_type is 'domino'"),
        ("dflash", nested(attention_sink_bias=True), None, "attention_sink_bias"),
        ("dflash", nested(mask_token_id=None), None, "mask_token_id is missing"),
        ("dflash", nested(target_layer_ids=[0, 4]), None, "from 0 to 3"),
        ("dflash", nested(target_layer_ids=[0, 1, 2]), None, "fc.weight has shape"),
        ("dflash", top(num_target_layers=40), None, "head of another model"),
        ("dflash", top(hidden_size=128), None, "head of another model"),
        ("dflash", top(hidden_act="gelu"), None, "hidden_act"),
        ("dflash", top(model_type="gemma4"), None, "model_type is 'gemma4'"),
        ("dflash", top(layer_types=["sliding_attention"] * 2), None, "sliding_window is missing"),
        ("dflash", None, lambda t: t | {"prefix_gru.weight": torch.ones(2)}, "prefix_gru.weight is not supported"),
        ("dflash-speculators", top(aux_hidden_state_layer_ids=[0, 2]), None, "from 1 to 4"),
        ("dflash-speculators", top(speculators_model_type="peagle"), None, "speculators_model_type is 'peagle'"),
        ("dflash-speculators", None, without("lm_head.weight"), "lm_head.weight is missing"),
        ("dflash2", nested(conv_group_size=24), None, "a divisor of the width"),
        ("dspark", nested(markov_head_type="lstm"), None, "markov_head_type"),
        ("dspark", nested(enable_confidence_head=False), None, "confidence_head.proj"),
        ("eagle3", top(eagle_config={"use_aux_hidden_state": False}), None, "use_aux_hidden_state"),
        ("eagle3", top(target_hidden_size=128), None, "target_hidden_size"),
        ("eagle3", top(fc_norm=True), None, "fc_norm.0.weight is missing"),
        ("eagle3", None, without("d2t"), "d2t is missing"),
        ("eagle3", None, lambda t: t | {"d2t": t["d2t"] + torch.arange(300)}, "d2t must hold"),
        ("eagle3", None, lambda t: t | {"t2d": t["t2d"].roll(1)}, "those that t2d marks"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(tiny_model, head_folder, tmp_path, name, config, tensors, message):
    with pytest.raises(mtp.MtpError, match=message):
        open_checkpoint(tiny_model(), tiny.rewritten(head_folder(name), tmp_path / "head", tensors, config))


def test_an_unknown_key_of_its_own_section_is_warned_of(tiny_model, head_folder, tmp_path):
    folder = tiny.rewritten(head_folder("dflash"), tmp_path / "head", config=nested(novelty=2))
    assert "does not apply dflash_config.novelty" in open_checkpoint(tiny_model(), folder).warnings[0]


def test_flags_that_do_not_fit_the_kind(command, tiny_model, head_folder):
    model, head = tiny_model(), head_folder("dflash")
    for arguments, message in (
        (("inspect", head), "pass it as --head"),
        (("inspect", model, "--head-wiring", "taps=0+2"), "reads no taps"),
        (("inspect", model, "--head", head, "--head-wiring", "pre-norm"), "in the form taps=0+2"),
        (("inspect", model, "--head", head, "--head-wiring", "taps=0+4"), "from 0 to 3"),
        (("inspect", model, "--head", head, "--head-norms", "raw"), "never raw"),
        (("convert", model, "out", "--head", head, "--bits", 4), "cannot hold a DFlash head"),
        (("convert", head, "out.gguf"), "only --bits or --dtype"),
    ):
        assert message in command("mtp", *arguments).error


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_head_is_packed_and_drafts_as_its_decoded_weights_do(
    command, tiny_model, head_folder, tmp_path, kind
):
    assert command("mtp", "convert", head_folder(kind), "small", "--bits", 4, "--group-size", 32).status == 0
    original, small = (open_checkpoint(tiny_model(), folder).head for folder in (head_folder(kind), "small"))
    assert small.design == original.design and small.tensors["fc"].encoding == "affine4"
    for name, weight in original.tensors.items():
        np.testing.assert_allclose(small.tensors[name].decode(), weight.decode(), atol=0.07 * abs(weight.data).max())
    assert tiny.tensors_of(tmp_path / "small").keys() >= tiny.tensors_of(head_folder(kind)).keys()
    assert json.loads((tmp_path / "small/config.json").read_text())["quantization"]["bits"] == 4

    assert command("mtp", "convert", "small", "decoded", "--dtype", "float32").status == 0
    models = (mtp.load(tiny_model(), head=head, backend="cpu", dtype="float32") for head in ("small", "decoded"))
    packed, decoded = (drafted(model, 12)[1] for model in models)
    assert packed == decoded


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_the_bundled_heads_accept_and_the_probe_finds_their_taps(command, tmp_path, kind):
    folder = resolve(f"demo-{kind}")
    assert sum(file.stat().st_size for file in folder.iterdir()) < 3e6
    result = mtp.generate(mtp.load(head=folder, backend="cpu"), "Explain: sockets", block_size=4, max_tokens=64)
    assert 1 + result.accepted / result.rounds > 2

    def misnumbered(config):
        if kind == "eagle3":
            return config | {"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}
        return nested(target_layer_ids=[2, 4, 7])(config)

    wrong = tiny.rewritten(folder, tmp_path / "wrong", config=misnumbered)
    verdict = command("mtp", "inspect", "--head", wrong, "--probe", "--backend", "cpu", "--json").json["probe"][
        "verdict"
    ]
    assert verdict.startswith("another wiring") and verdict.endswith("use --head-wiring taps=1+3+6")


def test_a_damaged_config_is_refused_or_runs(tiny_model, head_folder, tmp_path, fuzz_cases):
    chance, trunk = random.Random(0), open_checkpoint(tiny_model())
    target = instantiate(trunk, backend="cpu", threads=1).target
    hidden = target.forward(target.ops.tokens([5, 6]), target.new_state(), tapped=range(4))
    values = [None, True, False, 0, 1, 2, -1, 2**40, 0.5, float("nan"), "", "x", [], [1], [[0]], [0.5, 1], {}, {"a": 1}]
    others = ["causal", "use_swa", "sliding_window", "layer_types", "dflash_config", "eagle_config", "mtp_bench"]
    for name in CONFIGS:
        shutil.copytree(head_folder(name), tmp_path / name)
    ran = 0
    for _ in range(fuzz_cases):
        name = chance.choice(list(CONFIGS))
        config = copy.deepcopy(CONFIGS[name])
        section = chance.choice([config, *(value for value in config.values() if isinstance(value, dict))])
        section[chance.choice([*section, *others])] = chance.choice(values)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        with contextlib.suppress(mtp.MtpError):
            predictor = predictor_of(make_head(target, open_checkpoint(tiny_model(), tmp_path / name).head))
            predictor.read([5, 6, 7], [hidden])
            assert np.isfinite(predictor.predict().logits()[1]).all(), config
            ran += 1
    assert 0 < ran < fuzz_cases
