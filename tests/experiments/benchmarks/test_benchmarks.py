"""The benchmarks' plumbing and arithmetic. No speed is asserted."""

import sys

import numpy as np
import pytest

from environment import needs_mlx
from mtp_experiments.analysis.statistics import ratio_interval

pytestmark = pytest.mark.slow

# Scripted stand-ins that print what llama.cpp's programs print.
FAKE = """#!{python}
import json, os, sys
assert "glibc.malloc.hugetlb=1" in os.environ["GLIBC_TUNABLES"]
name, arguments = sys.argv[0].rpartition("/")[2], sys.argv[1:]
open(sys.argv[0] + ".arguments", "w").write(" ".join(arguments))
if name in ("llama-completion", "llama-cli"):
    print("system_info: n_threads = 2 | CPU : {features} |", file=sys.stderr)
elif name == "llama-spec-bench":
    assert "-rtr" in arguments and "--no-mmap" in arguments
    print(json.dumps({{"failures": 0, "decode_tps": 15, "speculative": {{"draft_tokens": 8, "accepted_tokens": 4}}}}))
elif "-rtr" in arguments:  # it decodes best repacked and without flash attention, and prefills best the other way
    repack, flash = (int(arguments[arguments.index(flag) + 1]) for flag in ("-rtr", "-fa"))
    print(json.dumps([{{"avg_ts": speed}} for speed in (1, 40 - 5 * repack + flash, 11 + 2 * repack - flash)]))
elif name == "llama-bench":
    print(json.dumps([{{"avg_ts": speed, "build_commit": "abc"}} for speed in (1, 50, 10)]))
else:
    seconds = {{"1": 0.8, "2": 0.4}}[arguments[arguments.index("--spec-draft-n-max") + 1]]
    print(f"decoded    8 tokens in {{seconds:8.3f}} seconds\\nn_drafted = 8\\nn_accept  = 6", file=sys.stderr)
"""
NATIVE = "AVX2 = 1 | AVX512 = 1 | AVX512_VNNI = 1 | AVX512_BF16 = 1 | AVX_VNNI = 1 | DOTPROD = 1"
SMALL = ("--backend", "cpu", "--max-tokens", 4, "--prefill-tokens", 8)


def fake_llama_cpp(folder, features):
    for program in ("llama-bench", "llama-completion", "llama-speculative-simple", "llama-cli", "llama-spec-bench"):
        (folder / program).write_text(FAKE.format(python=sys.executable, features=features))
        (folder / program).chmod(0o755)
    return folder


def test_ratios_are_against_the_peers_best_draft_count(command, tiny_model, tmp_path):
    folder = fake_llama_cpp(tmp_path, NATIVE)
    flags = ("--model", tiny_model("moe", 4, "gguf"), "--llama-cpp", folder, "--block-size", "2,3", "--repeats", 3)
    report = command("mtp-bench", "peers", *flags, "--ik-llama-cpp", folder, *SMALL, "--json").json
    ours, theirs = report["engines"]["mtp-bench"], report["engines"]["llama.cpp"]
    assert (theirs["drafts"], theirs["mtp_tok_s"], theirs["acceptance_rate"]) == (2, 20, 0.75)
    for ratio, key, peer in (("plain_ratio", "0", 13), ("mtp_ratio", str(ours["drafts"]), 20)):
        first, second, third = (found["decode"][key]["tok_s"] for found in ours["rounds"])
        assert report[ratio] == pytest.approx((first * second * third) ** (1 / 3) / peer)
        assert report[f"{ratio}_ci"] == pytest.approx(ratio_interval(np.log([first, second, third]) - np.log(peer))[1])
    assert report["prefill_ratio"] > 0 and report["bandwidth_share"] > 0 and 3 <= ours["distinct_experts"] <= 9
    assert report["fastest"] == {"plain_ratio": "ik_llama.cpp", "mtp_ratio": "llama.cpp", "prefill_ratio": "llama.cpp"}
    other = report["engines"]["ik_llama.cpp"]
    assert other["flags"] == {"decode": "-mmp 0 -rtr 1 -fa 0", "prefill": "-mmp 0 -rtr 0 -fa 1"}
    assert (other["prefill_tok_s"], other["acceptance_rate"]) == (41, 0.5)
    assert sys.platform != "linux" or 0 <= ours["huge_page_share"] <= 1
    assert set(report["skipped"]) == {"mlx-lm", "mlx-vlm"}


def test_every_engine_gets_the_sampling_settings(command, tiny_model, tmp_path):
    folder = fake_llama_cpp(tmp_path, NATIVE)
    flags = ("--model", tiny_model("moe", 4, "gguf"), "--llama-cpp", folder, "--block-size", 2, "--repeats", 1)
    outcome = command("mtp-bench", "peers", *flags, *SMALL, "--temperature", 0.7, "--repetition-penalty", 1.1)
    assert "temperature 0.7, repetition_penalty 1.1" in outcome.out and "does not sample" in outcome.out
    given = (folder / "llama-speculative-simple.arguments").read_text()
    assert "--temp 0.7 --top-k 0 --top-p 1.0 --min-p 0.0 --repeat-penalty 1.1" in given


def test_a_llama_cpp_without_vector_instructions_is_refused(command, tiny_model, tmp_path):
    flags = ("--model", tiny_model("moe", 4, "gguf"), "--llama-cpp", fake_llama_cpp(tmp_path, "SSE3 = 1 | AVX2 = 0"))
    assert "GGML_NATIVE" in command("mtp-bench", "peers", *flags, *SMALL).error


@needs_mlx
@pytest.mark.thorough
def test_mlx_lm_is_timed_on_the_same_checkpoint(command, tiny_model):
    outcome = command("mtp-bench", "peers", "--model", tiny_model("llama", 4), "--repeats", 1, *SMALL)
    assert sum(line.startswith("mlx-lm  ") for line in outcome.out.splitlines()) >= 2
    assert "llama.cpp was not measured" in outcome.out


def test_the_kernel_benchmark(command):
    report = command("mtp-bench", "kernels", "--encodings", "affine4,q6_k", "--repeats", 3, "--json").json
    assert [product["encoding"] for product in report["products"]] == ["affine4", "Q6_K"]
    for product in report["products"]:
        low, high = product["bandwidth_share_ci"] or (0, np.inf)  # a busy machine's is too wide, and withheld
        assert low < product["bandwidth_share"] < high
    assert "unknown encoding" in command("mtp-bench", "kernels", "--encodings", "int4").error
