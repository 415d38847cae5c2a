"""Each layout's drafts against its makers' code.

Install `dflash`, `speculators` and `mlx-vlm` with --no-deps, as they pin other versions of torch and transformers.
`speculators` also imports `datasets`, `loguru`, `pydantic-settings` and `hs-connectors`.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import needs_mlx
from mtp.model import DEMO, resolve
from reference_tapped import states_of
from tapped_heads import DRAFTS, drafted

pytestmark = [pytest.mark.thorough, needs_mlx]


def with_dflash(folder, trunk):
    code = pytest.importorskip("dflash.model")
    kind = getattr(code, json.loads((folder / "config.json").read_text())["architectures"][0])
    head = kind.from_pretrained(folder, dtype=torch.float32)

    def drafts(states, tokens, ours):
        block = torch.tensor([[tokens[-1]] + [head.mask_token_id] * len(ours)])
        rows = head(
            position_ids=torch.arange(len(tokens) + len(ours))[None],
            noise_embedding=trunk.model.embed_tokens(block)
            * code._draft_value(head.config, "input_embedding_scale", 1),
            target_hidden=code.extract_context_feature(states, head.target_layer_ids)[:, : len(tokens) - 1],
        )[:, 1:]
        if kind is code.DFlash2DraftModel:
            return head.propose(rows, block[:, 0], trunk.lm_head, 0)[0][0].tolist()
        return head.compute_logits(rows, trunk.lm_head).argmax(-1)[0].tolist()

    return drafts


def _speculator(folder, trunk):
    """Its own model, made from the folder's config and tensors. What a file leaves to the target comes from that."""
    code = pytest.importorskip("speculators")
    content = json.loads((folder / "config.json").read_text())
    config = code.SpeculatorModelConfig.from_dict(content)
    config.transformer_layer_config._attn_implementation = "eager"
    head = code.SpeculatorModel.registered_model_class_from_config(config)(config).float().eval()
    borrowed = {"embed_tokens.weight": trunk.model.embed_tokens.weight, "lm_head.weight": trunk.lm_head.weight}
    missing, unexpected = head.load_state_dict(borrowed | tiny.tensors_of(folder), strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return head, lambda ids: (ids if head.d2t is None else ids + head.d2t[ids]).tolist()


def with_speculators(folder, trunk):
    """Its training pass, which is fed our drafts as the true tokens, so that each is checked given those before it."""
    head, tokens_of = _speculator(folder, trunk)

    def drafts(states, tokens, ours):
        ids, at = torch.tensor([[*tokens, *ours, 0, 0]]), len(tokens) - 1
        taps = torch.cat([states[layer][:, :at] for layer in head.target_layer_ids], -1)
        taps = torch.nn.functional.pad(taps, (0, 0, 0, ids.shape[1] - at))
        if head.config.speculators_model_type == "eagle3":
            steps = head(taps[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(ours))
            return tokens_of(torch.stack([step[0, at - 1] for step in steps]))
        anchor = torch.arange(ids.shape[1])[None] == at
        inputs = (taps, ids, anchor, taps[..., : head.hidden_size], torch.zeros_like(ids))
        rows, logits, *_, places = head._backbone_forward(*inputs, max_anchors=1)
        before = ids[:, places] if head.config.sample_from_anchor else ids[:, (places - 1).clamp(min=at)]
        if markov := getattr(head, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=before, hidden_states=rows)
        best = logits.argmax(-1)
        if selector := getattr(head, "candidate_selector", None):
            candidates = logits.topk(selector.top_k).indices
            scores = selector.score_candidates(logits, rows, before, candidates)
            best = candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return tokens_of(best[0, -len(ours) :])

    return drafts


def _mlx_target(trunk):
    from mlx import core, nn

    (vocabulary, width), depth = trunk.lm_head.weight.shape, len(trunk.model.layers)
    embedding, output = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
    embedding.weight, output.weight = (core.array(m.weight.numpy()) for m in (trunk.model.embed_tokens, trunk.lm_head))
    config = SimpleNamespace(hidden_size=width, vocab_size=vocabulary, num_hidden_layers=depth)
    inner = SimpleNamespace(embed_tokens=embedding, layers=[None] * depth)
    return SimpleNamespace(config=config, model=inner, lm_head=output, rollback_speculative_cache=None)


def with_mlx_vlm(folder, trunk):
    code, mx = pytest.importorskip("mlx_vlm.speculative.drafters"), pytest.importorskip("mlx.core")
    content, target = json.loads((folder / "config.json").read_text()), _mlx_target(trunk)
    is_eagle = "eagle_config" in content or content.get("speculators_model_type") == "eagle3"
    stored = {n.replace("midlayer", "layers.0"): w for n, w in mx.load(str(folder / "model.safetensors")).items()}
    if is_eagle:  # it swaps a head's own embedding for the target's
        target.model.embed_tokens.weight = stored.setdefault("embed_tokens.weight", target.model.embed_tokens.weight)
    if "eagle_config" in content:  # it has the network, but no reader of SpecForge's layout
        from mlx_vlm.speculative.drafters import eagle3

        inputs_of = [number + 1 for number in content["eagle_config"]["eagle_aux_hidden_state_layer_ids"]]
        content = content | {"transformer_layer_config": content, "eagle_aux_hidden_state_layer_ids": inputs_of}
        head = eagle3.Model(eagle3.ModelConfig.from_dict(content))
        head.load_weights(list(head.sanitize(stored).items()))
    else:
        head, _ = code.load_drafter(str(folder))
    head.set_dtype(mx.float32)
    # It takes speculators' DSpark numbers for outputs, where their own code means inputs.
    shift = not (is_eagle or "speculators_model_type" in content)

    def drafts(states, tokens, ours):
        cache, greedy = head.reset(target), lambda logits: logits.argmax(-1)
        taps = [states[layer + shift][:, : len(tokens) - 1] for layer in head.config.target_layer_ids]
        taps = mx.array(torch.cat(taps, -1).numpy())
        if is_eagle:
            head.prefill_from_target_hidden(mx.array([tokens[:-1]]), taps, tokens[-1], greedy)
        return head.draft_block(tokens[-1], taps, cache, len(ours) + 1, greedy)[0].tolist()

    return drafts


ORACLES = {
    with_dflash: "dflash dflash-sliding dflash-causal dflash-both-ways dflash2",
    with_speculators: """dflash-speculators dflash2-speculators dspark-speculators dspark-gated dspark-rnn
        eagle3-speculators eagle3-deep""",
    with_mlx_vlm: "dflash dflash2 dspark dspark-flat dspark-speculators eagle3 eagle3-speculators",
}


@pytest.fixture(autouse=True)
def plain_torch():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize(("oracle", "name"), [(o, name) for o, names in ORACLES.items() for name in names.split()])
def test_drafts_equal_the_oracles_and_need_the_right_taps(tiny_model, head_folder, trunk, oracle, name):
    theirs = oracle(head_folder(name), trunk)

    def run(**options):
        model = mtp.load(tiny_model("moe"), head=head_folder(name), dtype="float32", threads=1, **options)
        return model, *drafted(model)

    model, text, rounds = run(backend="cpu")
    states = states_of(trunk, text)
    assert [(at, theirs(states, text[:at], ours)) for at, ours in rounds] == rounds
    assert run(backend="mlx")[2] == rounds
    for moved in model.head.layers + np.eye(len(model.head.layers), dtype=int):
        assert run(backend="cpu", head_wiring="taps=" + "+".join(map(str, moved)))[2] != rounds


@pytest.mark.parametrize(
    ("oracle", "name"),
    [(with_dflash, "dflash"), (with_mlx_vlm, "dflash"), (with_speculators, "eagle3"), (with_mlx_vlm, "eagle3")],
)
def test_the_trained_heads_draft_alike_in_their_oracles(oracle, name):
    trunk = tiny.oracle(DEMO)
    theirs = oracle(resolve(f"demo-{name}"), trunk)
    model = mtp.load(head=f"demo-{name}", backend="cpu", dtype="float32", threads=1)
    result = mtp.generate(model, "Explain: sockets", block_size=DRAFTS + 1, max_tokens=48, ignore_eos=True)
    text, at = result.prompt_ids + result.token_ids, len(result.prompt_ids) + 1
    states = states_of(trunk, text)
    for ours, accepted in zip(result.round_drafts, result.round_accepted, strict=True):
        assert not ours or theirs(states, text[:at], ours) == ours
        at += accepted + 1
    assert 0 < result.accepted < result.drafted


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_mlx_vlm_reads_a_quantized_head_as_we_do(command, tiny_model, head_folder, trunk, tmp_path, name):
    assert command("mtp", "convert", head_folder(name), "small", "--bits", 4, "--group-size", 32).status == 0
    theirs = with_mlx_vlm(tmp_path / "small", trunk)
    text, rounds = drafted(mtp.load(tiny_model("moe"), head="small", backend="cpu", dtype="float32", threads=1))
    states = states_of(trunk, text)
    assert [(at, theirs(states, text[:at], ours)) for at, ours in rounds] == rounds
