"""One model, stored in the ways that users have it."""

import json
import shutil

import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import BACKENDS
from mtp_runtime.read.opening import open_checkpoint

pytestmark = [pytest.mark.filterwarnings("error::mtp.MtpWarning"), pytest.mark.filterwarnings("ignore:only . of")]
PROMPT = [5, 900, 31, 7, 1200]


def behaviour(model, backend="cpu", **options):
    result = mtp.generate(
        mtp.load(model, backend=backend, dtype="float32", **options), PROMPT, block_size=3, max_tokens=12
    )
    return result.token_ids, result.round_drafts


def per_expert(tensors):
    result = {name: weight for name, weight in tensors.items() if ".experts." not in name}
    for name, weight in tensors.items():
        block, _, kind = name.rpartition(".")
        for index, matrix in enumerate(weight if ".experts." in name else []):
            parts = zip(("gate", "up"), matrix.chunk(2), strict=True) if kind == "gate_up_proj" else [("down", matrix)]
            result |= {f"{block}.{index}.{part}_proj.weight": values for part, values in parts}
    return result


def switch_mlp(tensors):
    result = {name: weight for name, weight in tensors.items() if ".experts." not in name}
    gate, up = tensors["mtp.layers.0.mlp.experts.gate_up_proj"].chunk(2, 1)
    stacks = {"gate": gate, "up": up, "down": tensors["mtp.layers.0.mlp.experts.down_proj"]}
    return result | {f"mtp.layers.0.mlp.switch_mlp.{name}_proj.weight": stack for name, stack in stacks.items()}


def transposed(tensors):
    return {name: weight.mT if ".experts." in name else weight for name, weight in tensors.items()}


def renamed(tensors, old, new):
    return {name.replace(old, new, 1): weight for name, weight in tensors.items()}


@pytest.fixture(scope="module")
def official(tiny_model):
    return tiny_model()


@pytest.fixture(scope="module")
def headless(tiny_model, tmp_path_factory):
    """As mlx-lm leaves a model: converted, and without its head."""
    target = tmp_path_factory.mktemp("headless") / "model"
    return tiny.rewritten(tiny_model("moe", 8), target, tiny.without_head, lambda c: c | {"mtp_bench": None})


@pytest.fixture(scope="module")
def expected(headless, official):
    return behaviour(headless, head=official)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("change", [per_expert, transposed, lambda t: {n: w.float() for n, w in t.items()}])
def test_expert_forms_and_float_types(official, tmp_path, change, backend):
    assert behaviour(tiny.rewritten(official, tmp_path / "m", change), backend) == behaviour(official)


def test_a_flat_text_only_export(official, tmp_path):
    flat = tiny.rewritten(
        official, tmp_path / "m", lambda t: renamed(t, "language_model.", ""), lambda c: c["text_config"]
    )
    assert behaviour(flat) == behaviour(official)


def test_shards_load_without_the_vision_tower_or_unrelated_files(official, tmp_path):
    folder = tiny.sharded(official, tmp_path / "m")
    next(folder.glob("*00004-of*")).unlink()
    (folder / "adapter.safetensors").write_text("not weights")
    assert behaviour(folder) == behaviour(official)


def test_json_files_saved_on_windows(official, tmp_path):
    folder = tiny.rewritten(official, tmp_path / "m")
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    answers = [mtp.generate(mtp.load(model, backend="cpu"), "Hello", max_tokens=4) for model in (folder, official)]
    assert (answers[0].prompt_ids, answers[0].token_ids) == (answers[1].prompt_ids, answers[1].token_ids)


@pytest.mark.parametrize("norms", [dict, tiny.shifted])
@pytest.mark.parametrize("experts", [dict, per_expert, switch_mlp])
@pytest.mark.parametrize("prefix", ["mtp.", "language_model.mtp.", ""])
def test_one_head_in_every_form_gives_the_same_drafts(official, headless, expected, tmp_path, norms, experts, prefix):
    head = renamed(experts(norms(tiny.head_of(official))), "mtp.", prefix)
    assert behaviour(headless, head=tiny.save(tmp_path / "head.safetensors", head)) == expected


@pytest.mark.parametrize(
    "name", ["mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors", "declared.safetensors"]
)
def test_sidecars_are_found(official, headless, expected, tmp_path, name):
    declared = {"mlx_lm_extra_tensors": {"mtp_file": name}} if name.startswith("declared") else {}
    folder = tiny.rewritten(headless, tmp_path / "m", config=lambda config: config | declared)
    tiny.save(folder / name, tiny.head_of(official))
    assert behaviour(folder) == expected


def test_a_drafter_folder(official, headless, expected, tmp_path):
    def as_drafter(config):
        return config | {"model_type": "qwen3_5_mtp", "tie_word_embeddings": True}

    head = renamed(switch_mlp(tiny.shifted(tiny.head_of(official))), "mtp.", "")
    folder = tiny.rewritten(official, tmp_path / "drafter", lambda _: head, as_drafter)
    assert behaviour(headless, head=folder) == expected
    with pytest.raises(mtp.MtpError, match="holds only an MTP head"):
        mtp.load(folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_head_quantized_differently_from_its_trunk(tiny_model, headless, tmp_path, backend):
    three_bits = tiny_model("moe", 3)
    head = open_checkpoint(three_bits).head.tensors
    decoded = {f"{name}.weight": torch.from_numpy(weight.decode()) for name, weight in head.items()}
    expected = behaviour(headless, head=tiny.save(tmp_path / "decoded.safetensors", decoded))
    assert behaviour(headless, backend, head=three_bits) == expected


def test_adding_head_tensors_to_a_converted_trunk_leaves_its_logits(official, headless, expected, tmp_path):
    joined = tiny.rewritten(headless, tmp_path / "m", lambda trunk: trunk | tiny.head_of(official))
    assert np.array_equal(
        mtp.load(joined, backend="cpu").logits(PROMPT), mtp.load(headless, backend="cpu").logits(PROMPT)
    )
    assert behaviour(joined) == expected


def test_a_shifted_head_with_small_input_norms_loads_unchanged(official, headless, tmp_path):
    head = open_checkpoint(headless, tiny.save(tmp_path / "h.safetensors", tiny.shifted(tiny.head_of(official)))).head
    means = [head.tensors[f"pre_fc_norm_{name}"].data.mean() for name in ("embedding", "hidden")]
    assert means == pytest.approx([0.27, 0.49], abs=0.005)


def test_a_mixed_head_is_reported_and_can_be_overridden(official, headless, expected, tmp_path):
    old_oq = tiny.shifted(tiny.head_of(official), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "input_layernorm"))
    path = tiny.save(tmp_path / "h.safetensors", old_oq)
    with pytest.warns(mtp.MtpWarning, match=r"mixed.*--head-norms q_norm,k_norm,post_attention_layernorm,norm"):
        assert behaviour(headless, head=path) == expected
    assert behaviour(headless, head=path, head_norms="q_norm,k_norm,post_attention_layernorm,norm") == expected
    assert behaviour(headless, head=path, head_norms="shifted") != expected


def test_a_declared_wiring_is_followed(official, tmp_path):
    def swap(tensors):
        return tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].roll(tiny.COMMON["hidden_size"], 1)}

    contract = {"mtplx_mtp_contract": {"concat_order": "hidden_embedding"}}
    folder = tiny.rewritten(official, tmp_path / "m", swap, lambda config: config | contract)
    assert behaviour(folder) == behaviour(official) != behaviour(folder, head_wiring="embedding-first")


def test_stop_tokens_come_from_every_file_that_names_one(official, tmp_path):
    folder = shutil.copytree(official, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    checkpoint = open_checkpoint(folder)
    ends = checkpoint.tokenizer.encode("<|im_end|><|endoftext|>")
    assert checkpoint.stop_ids == {7, 9, *ends}


def test_a_mixed_head_inside_a_raw_checkpoint_is_reported(official, tmp_path):
    folder = tiny.rewritten(official, tmp_path / "m", lambda t: t | tiny.shifted(tiny.head_of(official), ["q_norm"]))
    assert "q_norm look shifted" in open_checkpoint(folder).warnings[0]
