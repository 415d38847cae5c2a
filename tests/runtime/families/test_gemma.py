"""Gemma 4's text model against transformers, mlx-lm and llama.cpp, and its sliding caches."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import gemma
import mtp
import tiny
from environment import BACKENDS, first_only, needs_mlx
from gguf_files import rewrite
from mtp.model import Model
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.trees import Tree
from mtp_runtime.footprint import state_bytes
from mtp_runtime.read.gguf_file import read_gguf
from mtp_runtime.read.gguf_tokenizer import gguf_tokenizer
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.state import Batch

IDS = np.random.default_rng(0).integers(20, gemma.VOCABULARY, 5 * gemma.WINDOW).tolist()
MAIN = ["26b", "e2b"]  # between them, they have every part
EVERY = [kind if kind in MAIN else pytest.param(kind, marks=pytest.mark.thorough) for kind in gemma.KINDS]
THOROUGH_MLX = pytest.param("mlx", marks=[needs_mlx, pytest.mark.thorough])
TEXTS = ["It is  a truth,\n\n 123", " naïve 中文 🦙<|turn>user\n<turn|>", ""]


def logits(path, backend="cpu", ids=IDS, **options):
    return mtp.load(path, backend=backend, dtype="float32", **options).logits(ids)


def mlx_lm_logits(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


@pytest.fixture(scope="module")
def byte_vocabulary(tiny_model):
    return open_checkpoint(tiny_model("26b")).tokenizer


@pytest.fixture
def llama_cpp(request):
    if (programs := request.config.getoption("--llama-cpp")) is None:
        pytest.skip("needs --llama-cpp DIR")
    return Path(programs)


@pytest.mark.parametrize("backend", [*BACKENDS, "numpy"])
@pytest.mark.parametrize("kind", EVERY)
def test_float32_logits_equal_transformers_past_the_window(tiny_model, kind, backend):
    folder, ops = tiny_model(kind), ReferenceOps() if backend == "numpy" else make_ops(backend, "float32")
    wanted = tiny.oracle_logits(folder, IDS)
    assert len(set(wanted.argmax(-1).tolist())) > 20
    np.testing.assert_allclose(Model(open_checkpoint(folder), ops).logits(IDS), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", EVERY)
def test_the_releases_form_is_the_same_model(tiny_model, tmp_path, kind):
    published = gemma.published(tiny_model(kind), tmp_path / "published", kind)
    assert np.array_equal(logits(published), logits(tiny_model(kind)))


@pytest.mark.parametrize("backend", ["cpu", THOROUGH_MLX, pytest.param("numpy", marks=pytest.mark.thorough)])
def test_sliding_caches_stay_bounded_and_roll_back(tiny_model, backend):
    rng, ops = np.random.default_rng(1), ReferenceOps() if backend == "numpy" else make_ops(backend, "float32")
    model = Model(open_checkpoint(tiny_model("e2b")), ops)
    ids, target, state = rng.integers(gemma.VOCABULARY, size=790).tolist(), model.target, model.target.new_state()
    wanted = tiny.oracle_logits(tiny_model("e2b"), ids)
    for start, end in ((0, 250), (275, 760)):  # then rounds, across the places where a page is freed
        target.forward(ops.tokens(ids[state.length : end]), state)
        while state.length < end + 25:
            at, kept = state.length, int(rng.integers(5))
            hidden = target.forward(ops.tokens([*ids[at : at + kept], 1, 2, 3]), state, speculative=True)
            np.testing.assert_allclose(target.logits(hidden)[:kept], wanted[at : at + kept], rtol=0, atol=2e-4)
            state.commit(kept)
            state = state.copy() if start else state
    sliding, whole = (ops.read_state(layer)[0].shape[1] for layer in state.layers)
    assert gemma.WINDOW <= sliding < 32 and whole == state.length
    sliding, whole = (sum(layer.allocations().values()) for layer in state.layers)
    assert 4 * sliding <= whole
    growth = state_bytes(model.checkpoint, "float32", 2001) - state_bytes(model.checkpoint, "float32", 2000)
    assert growth == 2 * 2 * 64 * 4  # the one global cache's


@pytest.fixture(
    scope="module", params=[("e2b", "cpu"), ("26b", "cpu"), pytest.param(("e2b", "mlx"), marks=needs_mlx)], ids=str
)
def target(request, tiny_model):
    kind, backend = request.param
    options = {"kv_type": "q8_0"} if kind == "26b" else {"dtype": "float32"} if backend == "mlx" else {}
    return mtp.load(tiny_model(kind, 4 if kind == "26b" else None), backend=backend, **options).target


@given(seed=st.integers(0, 2**32), size=st.integers(2, 14))
@settings(max_examples=5)
def test_a_tree_in_a_batch_gives_what_each_path_does_alone(target, seed, size):
    ops, rng, state, other = target.ops, np.random.default_rng(seed), target.new_state(), target.new_state()
    target.forward(ops.tokens(IDS[: 1 + seed % 12]), state)
    tree = Tree([int(rng.integers(max(-1, row - 2), row)) for row in range(size)])
    tokens, before, alone = rng.integers(gemma.VOCABULARY, size=size).tolist(), state.copy(), []
    batch = Batch([other, state], [slice(0, 2), slice(2, 2 + size)], [None, tree])
    found = target.logits(target.forward(ops.tokens([5, 6, *tokens]), batch, True))[2:]
    for row, parent in enumerate(tree.parents):
        alone.append((alone[parent] if parent >= 0 else before).copy())
        wanted = target.logits(target.forward(ops.tokens(tokens[row : row + 1]), alone[row]))
        np.testing.assert_allclose(found[row], wanted[0], rtol=0, atol=1e-4 if ops.lazy else 0)
    state.commit(tree.paths[-1])
    found, wanted = (target.logits(target.forward(ops.tokens([7]), each)) for each in (state, alone[-1]))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 if ops.lazy else 0)


@pytest.mark.parametrize("kind", MAIN)
def test_its_passes_are_recorded_and_give_the_bits_of_those_that_python_runs(tiny_model, kind):
    class Counting(NativeOps):
        records, calls = True, 0

        def record(self, forward):
            return super().record(forward) if self.records else None

        def norm_runs(self, *arguments):
            self.calls += 1
            return super().norm_runs(*arguments)

    recorded, plain = Counting("bfloat16", 2, True), Counting("bfloat16", 1, True)
    plain.records = False
    models = [Model(open_checkpoint(tiny_model(kind, 4)), ops) for ops in (recorded, plain)]
    for ids in (IDS, IDS[:9], IDS[:1]):
        assert np.array_equal(*(model.logits(ids) for model in models))
    assert recorded.calls < plain.calls


@pytest.mark.parametrize("backend", BACKENDS)
def test_streamed_experts_give_the_same_logits(tiny_model, backend):
    whole, streamed = (logits(tiny_model("26b", 8, "gguf"), backend, expert_cache=slots) for slots in (None, 3))
    np.testing.assert_allclose(streamed, whole, rtol=0, atol=1e-5 * (backend == "mlx"))


def test_recorded_routing_is_transformers_and_a_budget_binds(tiny_model):
    import torch

    model = mtp.load(tiny_model("26b"), backend="cpu", dtype="float32")
    state = model.target.new_state()
    state.steering = state.steering._replace(recorded=True)
    model.target.forward(model.ops.tokens(IDS), state)
    theirs = tiny.oracle(tiny_model("26b"))(torch.tensor([IDS]), output_router_logits=True).router_logits
    assert np.array_equal(state.routes.read().experts, torch.stack(theirs, 1).topk(3).indices.numpy())
    state.steering = state.steering._replace(budget=4)
    model.target.forward(model.ops.tokens(IDS[:6]), state, speculative=True)
    assert max(len(np.unique(layer)) for layer in state.routes.read().experts.swapaxes(0, 1)) == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_soft_cap_does_not_hide_an_overflow(backend):
    ops = make_ops(backend, "float32")
    capped = ops.soft_cap(ops.activations(np.array([[1, 1e30, -2], [1, np.inf, 2]], np.float32)), 2.0)
    assert ops.read_tokens(ops.best(capped)) == [1, -1]
    np.testing.assert_allclose(ops.read_floats(capped)[0], [2 * np.tanh(0.5), 2, 2 * np.tanh(-1)], rtol=1e-6)


@pytest.mark.parametrize("kind", EVERY)
def test_a_model_and_its_tokenizer_survive_gguf_and_the_way_back(tiny_model, command, kind):
    source, written = tiny_model(kind), tiny_model(kind, layout="gguf")
    assert command("mtp", "convert", written, "back", "--format", "mlx").status == 0
    for path in (written, "back"):
        assert np.array_equal(logits(path), logits(source))
        ours = open_checkpoint(path).tokenizer
        for text in TEXTS:
            assert (ids := ours.encode(text)) == gemma.tokenizer().encode(text)
            assert "".join(ours.pieces(ids[1:])) == text
        assert {ours.decode([token]) for token in ours.stop_ids} == {"<eos>", "<turn|>", "<|tool_response>"}


@given(st.lists(st.sampled_from([b"\n", "🦙".encode(), "中".encode(), b"\xf0\x9f", b"\xff", b"\x80", None])))
@settings(max_examples=200)
def test_a_broken_character_spoils_only_itself_whole_or_streamed(byte_vocabulary, parts):
    token = byte_vocabulary.backend.token_to_id
    ids = [token(each) for part in parts for each in ([f"<0x{byte:02X}>" for byte in part] if part else ["<eos>"])]
    wanted = b"".join(part or b"<eos>" for part in parts).decode(errors="replace")
    assert byte_vocabulary.decode(ids) == "".join(byte_vocabulary.pieces(ids)) == wanted
    assert "".join(byte_vocabulary.token_texts(ids)).rstrip("\ufffd") == wanted.rstrip("\ufffd")


@needs_mlx
@pytest.mark.parametrize("kind", first_only(*gemma.KINDS))
def test_mlx_lm_reads_what_convert_writes(tiny_model, kind):
    folder = tiny_model(kind, 4, "mlx")
    wanted = mlx_lm_logits(folder)
    for backend in ("cpu", "mlx"):
        np.testing.assert_allclose(logits(folder, backend), wanted, rtol=0, atol=3e-4)


@needs_mlx
@pytest.mark.thorough
@pytest.mark.parametrize("kind", MAIN)
def test_what_mlx_lm_converts_gives_its_logits(tiny_model, tmp_path, kind):
    import mlx_lm

    source = gemma.published(tiny_model(kind), tmp_path / "published", kind)
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, q_group_size=32, q_bits=4)
    for backend in ("cpu", "mlx"):
        np.testing.assert_allclose(logits(tmp_path / "mlx", backend), mlx_lm_logits(tmp_path / "mlx"), atol=3e-4)


@pytest.mark.parametrize("kind", gemma.KINDS)
def test_llama_cpp_continues_a_written_file_as_we_do(llama_cpp, tiny_model, kind):
    path, prompt = tiny_model(kind, layout="gguf", dtype="float32"), "It is a truth, 123, that all do not see"
    flags = "-n 200 --temp 0 -no-cnv --no-display-prompt -ctk f32 -ctv f32 -fa off --special -t 1"
    program = [llama_cpp / "llama-completion", "-m", path, "-p", prompt, *flags.split()]
    theirs = subprocess.run(program, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
    model = mtp.load(path, backend="cpu")
    ids = mtp.generate(model, prompt, raw=True, max_tokens=3 * gemma.WINDOW).token_ids
    spellings = [model.tokenizer.token_bytes(token) for token in ids]
    assert len(set(ids)) > 4 and theirs.startswith(b"".join(spellings))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", MAIN)
def test_what_llama_cpp_converts_gives_transformers_logits(llama_cpp, tiny_model, tmp_path, kind):
    converter = next((p for folder in llama_cpp.parents if (p := folder / "convert_hf_to_gguf.py").exists()), None)
    if converter is None:
        pytest.skip("needs llama.cpp's source around its programs")
    source = gemma.published(tiny_model(kind), tmp_path / "published", kind)
    content = json.loads((source / "config.json").read_text()) | {"architectures": ["Gemma4ForConditionalGeneration"]}
    (source / "config.json").write_text(json.dumps(content))
    subprocess.run(
        [sys.executable, converter, source, "--outtype", "f32", "--outfile", tmp_path / "m.gguf"], check=True
    )
    np.testing.assert_allclose(logits(tmp_path / "m.gguf"), tiny.oracle_logits(tiny_model(kind), IDS), atol=1e-4)


@pytest.mark.thorough
def test_the_real_vocabulary_gives_llama_cpps_recorded_tokens(llama_cpp):
    path = next((p for folder in llama_cpp.parents if (p := folder / "models/ggml-vocab-gemma-4.gguf").exists()), None)
    if path is None:
        pytest.skip("needs llama.cpp's source around its programs")
    ours = gguf_tokenizer(read_gguf(path).values, path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        assert ours.encode(text, add_special=False) == (ids := list(map(int, line.split())))
        assert "".join(ours.pieces(ids)) == text
    tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=ours.backend, bos_token="<bos>")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"tools": [tool], "enable_thinking": True, "add_generation_prompt": True}
    wanted = theirs.apply_chat_template(messages, chat_template=ours.template, tokenize=False, **options)
    assert ours.render(messages, options) == wanted


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"layer_types": [gemma.GLOBAL, gemma.SLIDING] * 2}, "layer_types"),
        ({"per_layer_config": {"1": {"head_dim": 64}, "3": {"head_dim": 32}}}, "per_layer_config"),
        ({"per_layer_config": {"3": 7}}, "per_layer_config"),
        ({"num_kv_shared_layers": 3}, "no earlier one of its type"),
        ({"num_kv_shared_layers": 4}, "every layer shares KV"),
        ({"rope_parameters": {"rope_type": "default"}}, "rope_parameters"),
        ({"rope_parameters": {gemma.SLIDING: {"rope_type": "yarn"}}}, "rope_type"),
        ({"attention_k_eq_v": False}, "v_proj"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run_as_it_says_is_refused(tiny_model, tmp_path, command, change, named):
    folder = tiny.rewritten(tiny_model("26b"), tmp_path / "changed", config=lambda content: content | change)
    assert named in command("mtp", "inspect", folder).error


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({".attention.head_count_kv": [2, 1, 1, 1]}, "head_count_kv"),
        ({".attention.sliding_window_pattern": 2}, "sliding_window_pattern"),
        ({".feed_forward_length": [96, 96, 96, 32]}, "feed_forward_length"),
        ({".rope.scaling.factor": 8.0}, "rope.scaling.factor"),
    ],
    ids=str,
)
def test_so_is_such_a_gguf_file(tiny_model, tmp_path, command, keys, named):
    path = rewrite(tiny_model("26b", layout="gguf", dtype="float32"), tmp_path / "m.gguf", keys=keys)
    assert named in command("mtp", "inspect", path).error
