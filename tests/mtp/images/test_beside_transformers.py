"""Prompts with images: logits and drafts beside transformers', and text that speculation does not change."""

import functools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mtp
import seeing
import tiny
from environment import needs_mlx
from mtp.engine.generation import Generation, decode_round
from mtp.engine.prefixes import Prefixes
from mtp.engine.prompts import prompt_ids
from mtp.model import Model, open_with
from mtp_kernels.backends.reference import ReferenceOps
from reference_head import ReferenceHead
from seeing import END, PAD, START, asking, picture

WIDE, TALL, OTHER = picture(170, 90), picture(70, 130, 1), picture(170, 90, 2)
TWO = asking("Compare ", WIDE, " with ", TALL, " and say how they differ.")
BACKENDS = ["cpu", pytest.param("mlx", marks=needs_mlx)]
ENDLESS = {"max_tokens": 16, "ignore_eos": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*accept")


@pytest.fixture(scope="module")
def load(seeing_model):
    return functools.cache(lambda kind="moe", **options: mtp.load(seeing_model(kind), **{"backend": "cpu"} | options))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("pictures", [[], [WIDE], [WIDE, TALL]], ids=len)
def test_logits_are_those_of_transformers(seeing_model, load, kind, backend, pictures):
    model = load(kind, backend=backend, dtype="float32")
    ids = list(prompt_ids(model.checkpoint, asking(*(part for each in pictures for part in ("See ", each)), "What?")))
    assert ids.count(PAD) == [0, 15, 23][len(pictures)]
    wanted = seeing.oracle_logits(seeing_model(kind), ids, pictures)
    assert np.abs(model.logits(ids, images=pictures) - wanted).max() < 1e-4
    assert not pictures or np.abs(model.logits(ids) - wanted).max() > 0.1


def test_the_numpy_back_end_and_uneven_sections_agree_too(seeing_model, tmp_path):
    def uneven(config):
        config["text_config"]["rope_parameters"]["mrope_section"] = [5, 2, 1]
        return config

    folder = tiny.rewritten(seeing_model(), tmp_path / "uneven", config=uneven)
    found = Model(open_with(folder, {}), ReferenceOps()).logits([5, START, PAD, END, 6], images=[TALL])
    assert np.abs(found - seeing.oracle_logits(folder, [5, START, *[PAD] * 8, END, 6], [TALL])).max() < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_decoding_goes_on_at_the_positions_of_transformers(seeing_model, load, backend):
    generation = Generation(load(backend=backend, dtype="float32"), TWO, prefill_chunk=7, tree_nodes=5, **ENDLESS)
    generation.record_logprobs(0)
    result = generation.run()
    logits = seeing.oracle_logits(seeing_model(), result.prompt_ids + result.token_ids[:-1], [WIDE, TALL])[-16:]
    assert result.token_ids == logits.argmax(-1).tolist() and result.image_tokens == 23
    wanted = torch.tensor(logits).log_softmax(-1).amax(-1)
    np.testing.assert_allclose([each.logprob for each in generation.logprobs], wanted, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wiring", ["auto", "placeholders", "plain-positions"])
def test_the_head_reads_images_as_it_is_wired(seeing_model, load, backend, wiring):
    model, scores = load("moe", backend=backend, dtype="float32", head_wiring=wiring), []

    class Scoring(mtp.Drafter):
        """Gives its predictor all of the prompt's chunks at once, as a researcher's might."""

        def __init__(self, model):
            self.predictor, self.rows = model.head_predictor(), []

        def observe(self, context):
            self.rows.append(context.rows)

        def propose(self, context, count):
            self.predictor.read(context.tokens, self.rows)
            self.rows.clear()
            scores.append(self.predictor.predict().logits()[1])
            return []

    result = mtp.generate(model, TWO, drafter=Scoring, prefill_chunk=9, max_tokens=5, ignore_eos=True)
    whole, ids = seeing.oracle(seeing_model("moe")), result.prompt_ids + result.token_ids
    inputs, text = seeing.oracle_inputs(seeing_model("moe"), ids, [WIDE, TALL]), whole.model.language_model
    states = whole.model(**inputs, output_hidden_states=True)
    embedded = text.embed_tokens(inputs["input_ids"]) if wiring == "placeholders" else states.hidden_states[0]
    positions = whole.model.get_rope_index(**{k: v for k, v in inputs.items() if k != "pixel_values"})[0][..., 1:]
    trunk = SimpleNamespace(config=text.config, model=text)
    head = ReferenceHead(trunk, {n.removeprefix("mtp."): w for n, w in tiny.head_of(seeing_model("moe")).items()})
    joined = torch.cat([head.norms[0](embedded[:, 1:]), head.norms[1](states.last_hidden_state[:, :-1])], -1)
    given = {} if wiring == "plain-positions" else {"position_ids": positions}
    wanted = whole.lm_head(head.body(inputs_embeds=joined @ head.fc.T, use_cache=False, **given).last_hidden_state)[0]
    assert len(scores) == 3 and np.abs(scores - wanted[len(result.prompt_ids) - 1 :][:3].numpy()).max() < 1e-4


def test_text_is_the_same_at_every_block_size_with_any_drafter_and_in_a_batch(load, seeing_model):
    model = load("moe")
    plain = mtp.generate(model, TWO, block_size=1, **ENDLESS).token_ids
    assert plain != mtp.generate(model, asking("Compare ", OTHER, *TWO[0]["content"][2:]), **ENDLESS).token_ids

    class MostlyRight(mtp.Drafter):
        def propose(self, context, count):
            done = len(context.tokens) - len(prompt_ids(model.checkpoint, TWO))
            return [token + (at % 5 == 4) for at, token in enumerate(plain[done : done + count], done)]

    cases = [{"block_size": size, "drafter": drafter} for size in (2, 3, 8, 16) for drafter in ("head", MostlyRight)]
    cases += [{"tree_nodes": 6}, {"drafter": "lookup"}, {"draft_model": load("dense")}, {"prefill_chunk": 1}]
    for options in cases:
        assert mtp.generate(model, TWO, **options, **ENDLESS).token_ids == plain, options
    others = [asking(OTHER, "What?"), [{"role": "user", "content": "Hello"}]]
    alone = [mtp.generate(model, prompt, **ENDLESS) for prompt in (TWO, *others)]
    together = mtp.generate(model, [TWO, *others], **ENDLESS)
    assert [(r.token_ids, r.round_drafts) for r in together] == [(r.token_ids, r.round_drafts) for r in alone]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_snapshot_serves_only_the_same_images(load, backend):
    model, prefixes = load(backend=backend, dtype="float32"), Prefixes(10**8)

    def run(prompt, prefixes):
        generation = Generation(model, prompt, max_tokens=6, ignore_eos=True)
        generation.record_logprobs(0)
        deque(generation.prefill(prefixes, [4, 12, 24]), 0)
        while not generation.done:
            decode_round([generation])
        return generation

    assert prompt_ids(model.checkpoint, asking(WIDE, "What is it?")).images[0].grid == (4, 3, 5)
    # The same again; other pixels; as many tokens in another shape; and no image.
    for image, cached in [(WIDE, 0), (WIDE.copy(), 23), (OTHER, 3), (picture(90, 170), 3), ("<|vision_start|>", 3)]:
        reusing, fresh = (run(asking(image, "What is it, in a word or two?"), each) for each in (prefixes, None))
        assert reusing.cached == cached and reusing.result().round_drafts == fresh.result().round_drafts
        np.testing.assert_allclose(*([each.logprob for each in g.logprobs] for g in (reusing, fresh)), atol=1e-5)


def test_every_form_of_an_image_gives_the_same_prompt(load, tmp_path):
    WIDE.save(path := tmp_path / "a b.png")
    model, url = load(), seeing.url_part(WIDE)["image_url"]["url"]
    parts = [{"type": "image", key: value} for key, value in [("image", WIDE), ("path", path), ("url", path.as_uri())]]
    parts += [{"image": path.read_bytes()}, {"type": "input_image", "image_url": url}]
    parts += [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}]
    wanted = mtp.generate(model, asking(WIDE, "What?"), max_tokens=4)
    for prompt, options in [
        *((asking(part, "What?"), {}) for part in parts),
        ("What?", {"images": [str(path)]}),
        (asking({"type": "image"}, "What?"), {"images": WIDE}),
        (wanted.prompt_ids, {"images": [WIDE]}),
        (model.tokenizer.decode(wanted.prompt_ids).replace("<|image_pad|>" * 14, ""), {"images": [WIDE], "raw": True}),
    ]:
        result = mtp.generate(model, prompt, max_tokens=4, **options)
        assert (result.prompt_ids, result.token_ids) == (wanted.prompt_ids, wanted.token_ids)
    assert mtp.generate(load(max_image_tokens=6), "What?", images=[WIDE], max_tokens=1).image_tokens == 3
    for prompt in (asking(WIDE, "<|image_pad|>" * 14), asking({"type": "image"}), asking(parts[0] | {"max_pixels": 9})):
        with pytest.raises(mtp.MtpError, match="image"):
            mtp.generate(model, prompt)
