"""`mtp train-head`, on seeded tiny models. Runs are bounded by `--steps`, so that no result depends on the clock."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mtp
import tapped_heads
import tiny
from environment import first_only
from mtp.model import instantiate, resolve
from mtp.training import objective, optimize
from mtp.training.chains import HeadRows
from mtp.training.evaluation import rounds
from mtp.training.examples import Example
from mtp.training.export import write_head
from mtp.training.initial import existing_weights, random_weights
from mtp.training.plan import Plan, make_plan
from mtp.training.questions import Question, WrittenPrompts
from mtp.training.storage import claiming
from mtp.training.student import Student
from mtp.training.tapped_start import tapped_weights
from mtp.training.teacher import Teacher, top_tokens
from mtp.training.torch_ops import TorchOps
from mtp_runtime.layers import Hidden
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.schema import head_schema

pytestmark = pytest.mark.slow

OPENINGS = ([5, 6, 7, 8, 9, 10, 11], [5, 6, 7], [5, 6, 7, 300, 301], [5, 6, 7, 40, 41, 42, 43, 44, 45, 46])
UNSET = {"dense_mlp": None, "fresh": False, "kind": None, "drafts": 3, "layers": None}
LAYOUTS = [
    ("moe", None, None),
    ("moe", 4, "gguf"),
    ("dense", 4, "mlx"),
    ("llama3", None, None),
    ("llama3", 8, "gguf"),
    ("qwen2", None, None),
    ("qwen3", None, None),
    ("granite", None, None),
    ("qwen3_next", None, None),
]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Tiny products gain nothing from more, and lose much on a busy machine."""
    monkeypatch.setattr(objective, "STEP_ROWS", 256)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def train(command, tiny_model, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"Explain: the number {n * n}\n" for n in range(20)))

    def run(*flags, model=None, out="head"):
        fixed = (
            "--prompts",
            prompts,
            "--steps",
            6,
            "--batch",
            40,
            "--max-tokens",
            12,
            "--threads",
            1,
            "--backend",
            "cpu",
            "--device",
            "cpu",
            "--json",
        )
        return command("mtp", "train-head", "--model", model or tiny_model("llama"), "--out", out, *fixed, *flags)

    return run


def answers(checkpoint, tokens=10, openings=OPENINGS, dtype="float32"):
    questions = [Question(opening, held_out=True) for opening in openings]
    return Teacher(instantiate(checkpoint, backend="cpu", dtype=dtype), tokens).answer(questions, [0], 600)


def torch_head(checkpoint, weights=None):
    weights = weights or existing_weights(checkpoint.head, checkpoint.config)
    return Student(TorchOps(), Plan(checkpoint, 3), {name: weight.clone() for name, weight in weights.items()})


def noisy_head(checkpoint, folder):
    """Every tensor matters, and none is changed by being stored."""
    torch.manual_seed(0)
    weights = {
        name: (weight + torch.randn(weight.shape) * weight.shape[-1] ** -0.5).mul(256).round().div(256).clamp(-1, 1)
        for name, weight in random_weights(head_schema(checkpoint.config), 0).items()
    }
    write_head(folder, {name: weight.numpy() for name, weight in weights.items()}, checkpoint, "tiny", 3)
    return weights


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_batched_answers_are_the_engines(tiny_model, layout):
    path = tiny_model(*layout)
    model = mtp.load(path, backend="cpu", dtype="float32")
    for example, opening in zip(answers(open_checkpoint(path)), OPENINGS, strict=True):
        result = mtp.generate(model, opening, block_size=1, max_tokens=10)
        assert (example.tokens.tolist(), example.answer_start) == (opening + result.token_ids, len(opening))
        logits = model.logits(example.tokens)
        best = np.take_along_axis(logits, example.top_ids, 1) - logits.max(1, keepdims=True)
        np.testing.assert_allclose(example.top_logits, best, atol=3e-3)


def test_the_target_can_run_in_bfloat16(tiny_model):
    checkpoint = open_checkpoint(tiny_model("moe"))
    exact, rounded = (answers(checkpoint, 4, dtype=dtype)[0].hidden[:7] for dtype in ("float32", "bfloat16"))
    assert 0 < np.median(np.abs(exact - rounded)) < 0.03


def with_yarn(config):
    settings = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    config.get("text_config", config)["rope_parameters"] |= settings
    return config


@pytest.mark.parametrize("layout", [*LAYOUTS, ("dense", "yarn"), ("granite", "yarn")], ids=str)
def test_the_torch_head_and_the_engines_agree_on_every_link(tiny_model, tmp_path, tmp_path_factory, layout):
    if layout[-1] == "yarn":
        path = tiny.rewritten(tiny_model(layout[0]), tmp_path_factory.mktemp("yarn") / "m", config=with_yarn)
    else:
        path = tiny_model(*layout)
    checkpoint = open_checkpoint(path)
    weights, examples = noisy_head(checkpoint, tmp_path), answers(checkpoint, 6)
    batch = HeadRows(examples)
    starts = np.flatnonzero(batch.room >= 3)[::2]
    first, *links = (output.detach() for _, output in torch_head(checkpoint, weights).drafts(batch, starts, 3))
    assert batch.shared == 2

    head = mtp.load(path, head=tmp_path, backend="cpu", dtype="float32").head
    for span, example in zip(batch.spans[1:], examples, strict=True):
        for chain in np.flatnonzero((span.start <= starts) & (starts < span.end)):
            end, state = batch.positions[starts[chain]] + 1, head.new_state()
            seen = example.hidden[:end].astype(np.float32)
            hidden = head.forward(Hidden(seen, seen), example.tokens[1 : end + 1], state)
            np.testing.assert_allclose(first[starts[chain]], hidden.normed[0], atol=2e-4)
            for depth, link in enumerate(links, 1):
                hidden = head.forward(hidden, example.tokens[end + depth : end + depth + 1], state, speculative=True)
                np.testing.assert_allclose(link[chain], hidden.normed[0], atol=2e-4)

    read_back = existing_weights(open_checkpoint(path, tmp_path).head, checkpoint.config)
    assert all(torch.equal(read_back[name], weight) for name, weight in weights.items())


def test_held_out_rounds_are_those_of_decoding():
    checkpoint = open_checkpoint(resolve("demo"))
    opening = checkpoint.tokenizer.chat([{"role": "user", "content": "Explain: a list"}])
    result = mtp.generate(mtp.load(backend="cpu", dtype="float32"), opening, block_size=4, max_tokens=32)
    counted = list(rounds(torch_head(checkpoint), answers(checkpoint, 32, [opening])[0], 3))
    assert counted == list(zip(map(len, result.round_drafts), result.round_accepted, strict=True))
    assert len(set(result.round_accepted)) > 2


def test_top_tokens_equals_topk():
    for width in (2048, 757, 96):
        logits = torch.randn(5, width, generator=torch.Generator().manual_seed(width))
        (ids, gaps), (values, wanted) = top_tokens(logits.numpy(), 48), logits.topk(48)
        assert np.array_equal(ids, wanted) and np.array_equal(gaps, values - values[:, :1])


def test_the_model_writes_prompts_inside_its_template(tiny_model):
    checkpoint = open_checkpoint(tiny_model("llama"))
    questions = [replace(r, least=3, most=9) for r in WrittenPrompts(checkpoint, 0, False, None).take(0, 8)]
    examples = Teacher(instantiate(checkpoint, backend="cpu"), 4).answer(questions, [0], 600)
    assert len({example.prompt for example in examples}) == 8
    for question, example in zip(questions, examples, strict=True):
        text = checkpoint.tokenizer.decode(example.tokens[: example.answer_start].tolist())
        assert text.startswith("<|im_start|>user\n") and "<|im_end|>\n<|im_start|>assistant\n" in text
        assert 3 <= example.answer_start - len(question.opening) - len(question.closing) <= 9


def test_a_new_head_learns_and_drafts(train, tiny_model):
    report = train("--steps", 30).json
    assert (report["format_version"], report["steps"], report["fine_tuned"]) == (1, 30, False)
    assert report["held_out_answers"] == 2 and report["answers"] == 4 * 18
    assert report["held_out"]["survival"][0] > 0.3  # chance is 1 in 2048
    model = mtp.load(tiny_model("llama"), head="head", backend="cpu")
    plain, drafted = (mtp.generate(model, "Explain: the number 7", block_size=n, max_tokens=12) for n in (1, 3))
    assert drafted.token_ids == plain.token_ids and drafted.accepted


@pytest.mark.parametrize(("layout", "flags"), [(("moe", 4, "gguf"), ()), (("moe",), ("--fresh",)), (("qwen2",), ())])
def test_other_targets_train(train, command, tiny_model, tmp_path, layout, flags):
    path = tiny_model(*layout)
    report = train("--steps", 2, *flags, model=path).json
    assert report["fine_tuned"] == (report["held_out_before"] is not None) == (layout[-1] == "gguf")
    described = command("mtp", "inspect", path, "--head", "head", "--context", 9, "--json").json
    assert (described["has_head"], described["head_norms"], described["warnings"]) == (True, "shifted", [])
    is_drafter = json.loads((tmp_path / "head/config.json").read_text())["model_type"] == "qwen3_5_mtp"
    assert is_drafter == (layout[0] == "moe")


def test_a_dense_head_drafts_for_a_moe(train, command, tiny_model):
    path = tiny_model("moe")
    assert "--fresh" in train("--dense-mlp", 40, model=path).error
    assert train("--fresh", "--dense-mlp", 40, "--steps", 20, model=path).json["held_out"]["survival"][0] > 0.02
    for streamed in (None, 4):
        model = mtp.load(path, head="head", backend="cpu", expert_cache=streamed)
        assert (model.checkpoint.head.dense_width, model.checkpoint.head.experts) == (40, 0)
        # So weak a head needs hundreds of drafts before none being accepted is a fault.
        results = mtp.generate(model, [f"Explain: the number {n}" for n in range(24)], max_tokens=12)
        assert sum(result.accepted for result in results)
    assert train("--head", "head", "--steps", 1, model=path, out="b").json["fine_tuned"]
    assert "has no experts" in command("mtp", "convert", path, "out", "--head", "head", "--bits", 8).error


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_other_kinds_train_on_a_quantized_target(train, tiny_model, kind):
    path, flags = tiny_model("llama", 4, "gguf"), ("--kind", kind, "--drafts", 2, "--cache", "data")
    report = train(*flags, model=path).json
    assert (report["kind"], report["fine_tuned"]) == (kind, False) and report["held_out"]["survival"][0] > 0.2
    assert mtp.generate(mtp.load(path, head="head", backend="cpu"), "Explain: the number 7", max_tokens=12).accepted
    assert "other settings (layers)" in train(*flags, "--layers", 3, model=path).error
    assert "drop --head or --kind" in train("--head", "head", "--kind", "mtp", model=path, out="b").error
    tuned = train("--head", "head", "--steps", 1, *flags[2:], model=path, out="b").json
    assert tuned["fine_tuned"] and tuned["held_out_before"] == report["held_out"]


@pytest.mark.parametrize("name", first_only("dflash-sliding", "eagle3", "dflash-speculators", "eagle3-deep", count=2))
def test_a_published_head_is_trained_on_the_drafts_of_decoding(train, tiny_model, tmp_path, name):
    folder = tapped_heads.build(tmp_path / "published", name)
    model = mtp.load(tiny_model(), head=folder, backend="cpu", dtype="float32")
    plan = make_plan(SimpleNamespace(model=tiny_model(), head=folder, head_norms="auto", **UNSET))
    head = Student(TorchOps(), plan, tapped_weights(plan, 0))
    text, rounds = tapped_heads.drafted(model, 12)
    hidden = model.target.forward(model.ops.tokens(text), model.target.new_state(), tapped=plan.taps)
    taps, unread = np.stack([hidden.taps[layer].residual for layer in plan.taps], 1), np.zeros((len(text), 1))
    for at, drafts in rounds:
        tokens = np.array(text[:at] + drafts + text[at + 3 :], np.int32)
        example = Example(tokens, hidden.normed, unread, unread, taps, answer_start=5, held_out=False)
        starts = np.array([6, at - 2]) + len(text) - 5  # in the second example, after a prefix that the two share
        outputs = head.drafts(HeadRows([example, example]), starts, 3)
        best = [(output[rows.searchsorted(starts[1])] @ head.lm_head.T).argmax() for rows, output in outputs]
        assert head.ids[best].tolist() == drafts

    assert train("--head", folder, "--steps", 1, model=tiny_model()).json["fine_tuned"]
    before, after = tiny.tensors_of(folder), tiny.tensors_of(tmp_path / "head")
    assert before.keys() == after.keys() and all(after[n].equal(before[n]) for n in before.keys() & {"d2t", "t2d"})


@pytest.mark.parametrize("stage", ["generating", "training"])
def test_a_stopped_run_resumes_to_the_same_head(train, monkeypatch, tmp_path, stage):
    owner, name, last = (Teacher, "answer", 1) if stage == "generating" else (objective.Objective, "__call__", 3)
    original, calls = getattr(owner, name), []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == last + 1:
            raise KeyboardInterrupt
        return original(*arguments)

    assert train(out="whole").status == 0
    monkeypatch.setattr(optimize, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(optimize, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(owner, name, stopping)
    assert train().status == 130 and not (tmp_path / "head/model.safetensors").exists()
    (leftover := tmp_path / "head/training/.state.safetensors.partial-x").mkdir()
    assert train().json["steps"] == 6 and not leftover.exists()
    assert len(calls) == (3 if stage == "generating" else 7)  # only the interrupted call was made twice
    assert (tmp_path / "head/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_settings_never_mix(train, tiny_model, tmp_path):
    first = train("--steps", 1, "--cache", "data").json
    assert "other settings (seed)" in train("--seed", 1).error
    assert "other settings (model)" in train(model=tiny_model("qwen2")).error
    assert "other settings (max-tokens)" in train("--max-tokens", 8, "--cache", "data", out="b").error
    assert train("--steps", 1, "--drafts", 2, "--cache", "data", out="b").json["data_s"] == first["data_s"]
    with claiming(tmp_path / "busy", {}, "--cache"):
        assert "another run" in train("--cache", "busy", out="c").error
    (tmp_path / "data/from-00000000.safetensors").write_bytes(b"cut")
    assert "is damaged; remove it" in train("--cache", "data").error
    (tmp_path / "prompts.txt").write_text("".join(f"Explain: {n}\n" for n in range(20)))
    assert "other settings (prompts)" in train().error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--minutes", 1e-6), "too little data"),
        (("--raw", "--max-tokens", 4), "too little data"),
        (("--minutes", "nan"), "positive number"),
        (("--data-share", 1), "between 0 and 1"),
        (("--device", "abacus"), "no device"),
        (("--head", "demo"), "head of another model"),
        (("--head", "demo", "--fresh"), "drop one"),
        (("--kind", "medusa"), "--kind must be"),
        (("--layers", 2), "new eagle3 or dflash head"),
        (("--out", "."), "is not from `mtp train-head`"),
    ],
)
def test_bad_input(train, flags, message):
    assert message in train(*flags).error


def test_too_few_prompts(train, tmp_path):
    (tmp_path / "prompts.txt").write_text("Explain: one\nExplain: two\n" * 50)
    assert "too little data" in train().error and not (tmp_path / "head").exists()


def test_a_missing_extra(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert "'.[train]'" in train().error


def test_a_head_knows_its_target(command, tiny_model, tmp_path):
    source = tiny_model("llama")
    noisy_head(open_checkpoint(source), tmp_path / "head")
    assert command("mtp", "convert", source, "sibling", "--dtype", "float16").status == 0
    for same in ("sibling", tiny_model("llama", 2, "mlx"), tiny_model("llama", 4, "gguf")):
        assert command("mtp", "inspect", same, "--head", "head", "--json").json["has_head"]

    torch.manual_seed(1)
    for name, noise in (("unrelated", 10), ("fine-tune", 0.05)):

        def change(tensors, noise=noise):
            return {n: w + noise * w.std() * torch.randn_like(w) for n, w in tensors.items()}

        other = tiny.rewritten(source, tmp_path / name, change)
        assert (
            "trained for tiny" in command("mtp", "generate", "--model", other, "--head", "head", "--prompt", "a").error
        )
    assert "cannot hold a head" in command("mtp", "convert", source, "out.gguf", "--head", "head").error

    config = json.loads((tmp_path / "head/config.json").read_text())
    for record, message in (({"target": {"samples": 3}}, "is damaged"), ({"format_version": 2}, "format_version")):
        (tmp_path / "head/config.json").write_text(json.dumps(config | {"mtp_bench": config["mtp_bench"] | record}))
        assert message in command("mtp", "inspect", source, "--head", "head").error


@pytest.mark.parametrize("name", ["smollm2-135m", "granite-1b-a400m"])
def test_a_bundled_head_is_small_and_knows_its_model(command, name):
    assert sum(file.stat().st_size for file in resolve(name).iterdir()) < 15e6
    assert "head of another model" in command("mtp", "inspect", "demo", "--head", name).error
