"""The `mtp` command."""

import subprocess
import sys

import pytest

import tiny
from environment import MOSTLY_CPU
from mtp.model import DEMO
from mtp.terminal import printable
from mtp_kernels.backends.cpu import NativeOps, simd_targets


def test_generate_streams_text_and_prints_the_same_as_json(command):
    flags = ("generate", "--prompt", "Explain: files", "--max-tokens", 12, "--backend", "cpu")
    result, streamed = command("mtp", *flags, "--json").json, command("mtp", *flags)
    keys = "text prompt_ids token_ids stop_reason rounds drafted accepted round_drafts "
    keys += "prefill_s decode_tok_s peak_rss_mb backend simd"
    assert set(keys.split()) <= result.keys()
    assert (result["backend"], result["simd"]) == ("cpu", simd_targets()[0])
    assert streamed.out == result["text"] + "\n"
    assert "block 3 (drafts: 2" in streamed.err


def test_raw_and_thinking_change_the_prompt(command):
    def prompt(*flags):
        return command("mtp", "generate", "--prompt", "Hi", "--max-tokens", 1, "--json", *flags).json["prompt_ids"]

    assert len(prompt("--raw")) < len(prompt("--thinking")) < len(prompt("--no-thinking"))


def test_ids_need_no_tokenizer(command, tiny_model, tmp_path):
    (tiny.rewritten(tiny_model("llama"), tmp_path / "m") / "tokenizer.json").unlink()
    result = command("mtp", "generate", "--model", "m", "--prompt-ids", "1, 2,3", "--max-tokens", 3, "--json").json
    assert (result["text"], result["prompt_ids"], result["block_size"]) == (None, [1, 2, 3], 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--prompt", "a", "--block-size", 0), "--block-size"),
        (("--prompt", "a", "--block-size", "x"), "--block-size"),
        (("--prompt", ""), "the prompt is empty"),
        (("--prompt", " \n"), "the prompt is empty"),
        (("--prompt-ids", ""), "the prompt is empty"),
        (("--prompt-ids", "1,2048"), "token id 2048 is out of range"),
        (("--prompt-ids", "-1"), "token id -1 is out of range"),
        (("--prompt-ids", "1,b"), "whole numbers"),
        (("--prompt-ids", ",".join("1" * 4097)), "beyond the model's context of 4096"),
        ((), "give one prompt"),
        (("--prompt", "a", "--model", "./nowhere"), "does not exist"),
        (("--prompt", "a", "--backend", "cuda"), "unknown back end"),
        (("--prompt", "a", "--dtype", "int8"), "unknown dtype"),
        (("--prompt", "a", "--threads", 0), "threads must be"),
        (("--prompt", "a", "--temperature", -1), "temperature must be"),
        (("--prompt", "a", "--head-norms", "most"), "unknown head norms"),
        (("--prompt", "a", "--head-wiring", "pre-norm,post-norm"), "unknown head wiring"),
        (("--promt", "a"), "--promt"),
    ],
)
def test_bad_input_gets_one_line(command, flags, words):
    assert words in command("mtp", "generate", *flags).error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "say what to write"),
        (("--bits", 7), "--bits must be"),
        (("--bits", 3, "--format", "gguf"), "4 or 8 for gguf"),
        (("--format", "onnx"), "mlx or gguf"),
    ],
)
def test_bad_conversions_write_nothing(command, tmp_path, flags, words):
    assert words in command("mtp", "convert", "demo", "out", *flags).error
    assert not list(tmp_path.iterdir())


def test_speculation_needs_a_head(command, tiny_model, tmp_path):
    folder = tiny.rewritten(tiny_model(), tmp_path / "m", tiny.without_head)
    assert "no MTP head" in command("mtp", "generate", "--model", folder, "--prompt", "a", "--block-size", 2).error
    assert "no MTP head" in command("mtp-bench", "--model", folder, "--block-size", 3).error
    assert "dropped" in command("mtp", "generate", "--model", folder, "--prompt", "a", "--max-tokens", 1).err
    report = command("mtp", "inspect", folder, "--json").json
    assert not report["has_head"] and "dropped" in report["warnings"][0]


def test_inspect(command, tiny_model):
    short, long = (command("mtp", "inspect", tiny_model("moe", 4), "--context", n, "--json").json for n in (1, 1001))
    assert (short["architecture"], short["layers"], short["has_head"], short["dtype"]) == (
        "qwen3_5_moe",
        4,
        True,
        "bfloat16",
    )
    assert (short["trunk_norms"], short["head_norms"], short["warnings"]) == ("shifted", "shifted", [])
    expert_bytes = 4 * 12 * 3 * 96 * 64 * (4 + 32 / 32) / 8  # layers, experts, matrices; a scale and a bias per 32
    assert short["precision"]["routed experts"] == {"4-bit affine/32": expert_bytes}
    assert short["bytes_per_token"] < short["weight_bytes"] - expert_bytes * 9 / 12
    assert (
        long["memory_bytes"] - short["memory_bytes"] == 1000 * 2 * 2 * 2 * 32 * 2
    )  # caches, K and V, heads, size, bytes
    assert "trunk raw, head raw" in command("mtp", "inspect", tiny_model()).out


def test_the_probe_approves_the_demo(command):
    probe = command("mtp", "inspect", "demo", "--probe", "--backend", "cpu", "--json").json["probe"]
    assert "the loaded wiring" in probe["verdict"]
    assert next(row["acceptance"] for row in probe["wirings"] if row["loaded"]) > 0.4


def test_a_miswired_head_draws_a_warning_and_the_probe_finds_the_fix(command, tmp_path):
    def swap(tensors):
        return tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].roll(256, 1)}

    folder = tiny.rewritten(DEMO, tmp_path / "m", swap)
    generate = (
        "generate",
        "--model",
        folder,
        "--prompt",
        "Explain: sockets",
        "--max-tokens",
        64,
        "--ignore-eos",
        "--backend",
        "cpu",
    )
    assert "implausibly low" in command("mtp", *generate).err
    verdict = command("mtp", "inspect", folder, "--probe", "--backend", "cpu", "--json").json["probe"]["verdict"]
    assert "hidden-first" in verdict
    assert "warning" not in command("mtp", *generate, *verdict.partition("; use ")[2].split()).err


@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.slow
def test_selfcheck_passes(command, backend):
    report = command("mtp", "selfcheck", "--backend", backend, "--json").json
    assert report["passed"] and report["backend"] == backend and len(report["checks"]) >= 30


def test_selfcheck_fails_on_a_broken_rollback(command, monkeypatch):
    class KeepsEverything(NativeOps):
        def record(self, forward):
            return None

        def gated_delta(self, state, *, speculative, **inputs):
            return super().gated_delta(state.inner, **inputs, speculative=False)

        def gated_delta_state(self, layer):
            return type("State", (), {"inner": super().gated_delta_state(layer), "commit": lambda *_: None})()

    monkeypatch.setattr("mtp.model.make_ops", lambda backend, dtype, *_: KeepsEverything(dtype, 1, False))
    monkeypatch.setattr("mtp.tools.selfcheck.operation_errors", lambda *_: ())
    outcome = command("mtp", "selfcheck", "--backend", "cpu")
    failed = [line for line in outcome.out.splitlines() if line.endswith("FAILED")]
    assert outcome.status == 1 and sum("rollback" in line for line in failed) == 4
    assert not any("logits" in line for line in failed)


def run_without(modules, entry, *arguments):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); from {entry}.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("entry", ["mtp", "mtp_experiments"])
def test_help_imports_nothing_heavy(entry):
    assert "Usage" in run_without(["numpy", "pandas", "pydantic", "transformers"], entry, "--help").stdout


def test_cpu_needs_neither_mlx_nor_torch_nor_transformers():
    absent, flags = (
        ["mlx", "mlx_lm", "torch", "transformers"],
        ("generate", "--prompt", "Hi", "--max-tokens", "3", "--backend"),
    )
    assert run_without(absent, "mtp", *flags, "cpu").returncode == 0
    assert "use --backend cpu" in run_without(absent, "mtp", *flags, "mlx").stderr


def test_without_the_extension_a_run_warns_and_gives_the_same_text(command):
    flags = ("generate", "--prompt", "Hi", "--max-tokens", "6", "--backend", "cpu", "--dtype", "float32")
    slow = run_without(["mtp_kernels._native"], "mtp", *flags)
    assert "slow path" in slow.stderr and "cpu (numpy)" in slow.stderr
    assert slow.stdout == command("mtp", *flags).out


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\x9b\r\n\t[b]é") == "a\\x1b[2J\\x9b\\x0d\n\t[b]é"
