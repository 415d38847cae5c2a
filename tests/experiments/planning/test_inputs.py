"""Configs as people write and save them, and the prompts that they choose."""

import contextlib
import json
from collections import Counter

import jsonschema
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from environment import ROOT, SHARED, needs_shared
from mtp import MtpError
from mtp.prompt_files import read_prompts
from mtp_experiments.planning.config import json_schema
from mtp_experiments.planning.config_file import load_config
from mtp_experiments.planning.prompt_sets import BUNDLED, chosen_prompts, stratified


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_list_their_arms_and_fit_the_schema(command, path):
    assert len(command("mtp-bench", path, "--dry-run", "--json").json["arms"]) > 1
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema())


def test_the_shipped_schema_is_current_and_strict(command):
    schema = json.loads((ROOT / "configs/sweep.schema.json").read_text())
    assert schema == command("mtp-bench", "schema").json
    jsonschema.validate(load_config(None, {"temperature": [0, 1], "block_size": "auto"}).as_written(), schema)
    for wrong in ({"block_sizes": 2}, {"block_size": [2, 17]}, {"top_p": 2}, {"repeats": [1, 2]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_a_dry_run_lists_each_distinct_arm_once_and_opens_no_model(command, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: [no/such, no/other]\nbackend: CPU\ntemperature: [0, 0.8]\ntop_k: 20\nverifier: [coupled, Block]\n"
        "block_size: [auto, 3, 3]\nrepeats: 2"
    )
    listed = command("mtp-bench", "c.yaml", "--dry-run", "--json").json
    assert [arm["arm"] for arm in listed["arms"][:8]] == [
        "such, temperature 0, top k 0, block 1",
        "such, temperature 0, top k 0, verifier coupled, block 3",
        "such, temperature 0, top k 0, verifier coupled, block auto",
        "such, temperature 0.8, top k 20, block 1",
        "such, temperature 0.8, top k 20, verifier coupled, block 3",
        "such, temperature 0.8, top k 20, verifier coupled, block auto",
        "such, temperature 0.8, top k 20, verifier block, block 3",
        "such, temperature 0.8, top k 20, verifier block, block auto",
    ]
    assert (len(listed["arms"]), listed["trials"]) == (16, 16 * 24 * 2) and not (tmp_path / "results").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_from_windows_with_paths_relative_to_it(tmp_path, encoding):
    (tmp_path / "local").mkdir()
    path = tmp_path / "sweep.yaml"
    path.write_bytes(
        "\r\nBlock-Size: 2, 3\r\n\r\nprompts: é.txt\r\nmodel: local\r\nhead: org/name@v1\r\nrepeats: 2\r\n".encode(
            encoding
        )
    )
    config = load_config(path, {"repeats": 5, "max_tokens": None})
    assert (config.block_size, config.repeats, config.head) == ((2, 3), 5, ("org/name@v1",))
    assert (config.prompts, config.model) == ((str(tmp_path / "é.txt"),), (str(tmp_path / "local"),))


def test_a_config_pasted_from_a_web_page(tmp_path):
    (tmp_path / "c.yaml").write_text(
        '```yaml\nformat_version: "1"\nmodel:\xa0Demo\ntop_k:\n\xa0\xa0-\xa0"5"\n```', "utf-8"
    )
    config = load_config(tmp_path / "c.yaml", {})
    assert (config.model, config.top_k) == (("demo",), (5,))


def test_axes_from_numpy_sets_and_commas():
    config = load_config(None, {"block_size": np.arange(2, 4), "top_k": {9, 5}, "max_tokens": "64,128"})
    assert (config.block_size, config.top_k, config.max_tokens) == ((2, 3), (5, 9), (64, 128))


MERGES = "m0: &m0 {top_k: 1}\n" + "".join(f"m{i}: &m{i} {{<<: [*m{i - 1}, *m{i - 1}]}}\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "a: &a {top_k: 1, seed: 1}\nb: &b {top_k: 2, sample: 2}\n<<: [*a, *b]\nseed: 3",
            {"top_k": 1, "sample": 2, "seed": 3},
        ),
        (
            "siblings:\n- &s {bfloat16: a, float16: b}\n- {<<: *s, float16: c}",
            {"siblings": [{"bfloat16": "a", "float16": x} for x in "bc"]},
        ),
        pytest.param(MERGES + "<<: *m59", {"top_k": 1}, id="doubling merges"),
        (
            "sample: 010\ntop_k: [08, 010]\nblock_size: 010\nseed: 0x10",
            {"sample": 10, "top_k": [8, 10], "block_size": 10, "seed": 16},
        ),
        (
            "temperature: 0, 0.8\ntop_p: [0.5,1]\nmin_p: 1e-2",
            {"temperature": [0, 0.8], "top_p": [0.5, 1], "min_p": 0.01},
        ),
        (
            "temperature: [0,1]\ntop_p: 1.000\nmax_tokens: [8,128]",
            {"temperature": [0, 1], "top_p": 1, "max_tokens": [8, 128]},
        ),
        ("categories: [no, 1.10, 010, 2025-01-31, 1:30]", {"categories": ["no", "1.10", "010", "2025-01-31", "1:30"]}),
    ],
)
def test_yaml_is_read_as_it_was_meant(tmp_path, text, expected):
    (tmp_path / "c.yaml").write_text(text)
    assert load_config(tmp_path / "c.yaml", {}).as_written().items() >= expected.items()


def test_a_flag_with_a_decimal_comma_is_refused(command):
    assert "one number or several" in command("mtp-bench", "--temperature", "0,8").error
    assert load_config(None, {"temperature": ["0,1", "0,0.8"]}).temperature == (0, 1, 0, 0.8)
    assert load_config(None, {"presence_penalty": ["-1,0,1"]}).presence_penalty == (-1, 0, 1)


def nested(depth):
    return f"[&n{depth} {nested(depth - 1)}, *n{depth}]" if depth else "[1]"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("repeats: 1\nblock_sizes: [2]", "line 2: unknown setting 'block_sizes'; did you mean block_size?"),
        ("siblings:\n  bfloat16: a\n  fp16: b", "line 3: unknown setting 'fp16'"),
        ("block_size: [2, 0]", "line 1: invalid block_size"),
        ("max_tokens: yes", "not true or false"),
        ("repeats: 1\nrepeats: 2", "line 2: repeats is set twice"),
        ("block_size: [2", "correct the YAML"),
        ("- 2", "should hold settings"),
        ("format_version: 2", "update mtp-bench"),
        ("model: a\nsiblings: {bfloat16: a, float16: b}", "keep one"),
        ("siblings: {bfloat16: demo}", "--derive-sibling"),
        ("model: !!python/object/apply:os.getcwd []", "correct the YAML"),
        ("prompts: absent.txt", "absent.txt"),
        ("repeats: 1\nbackend: [cpu, gpu]", "line 2: unknown back end 'gpu'"),
        ("repeats: 1\ndrafter: lokup", "line 2: no installed package offers the drafter 'lokup'; did you mean lookup?"),
        ("temperature: .nan", "line 1: invalid temperature"),
        ("context_length: 16,384", "one number or several"),
        ("max_tokens: 1,024", "one number or several"),
        ("max_tokens: [1,024, 2,048]", "one number or several"),
        ("max_tokens: 1 024", "one number or several"),
        ("seed: 1\ntemperature: 0,8", "line 2: invalid temperature: that could be one number or several"),
        ("temperature: [0,7, 0,8]", "one number or several"),
        ("min_p:\n- 0,1", "one number or several"),
        ("expert_cache: 1,5 GB", "one number or several"),
        ("context_length: 16.000", "thousands or decimals"),
        ("max_tokens: 1:30", "invalid max_tokens"),
        ("<<: 3", "takes a mapping"),
        ("a: &a {top_kk: 1}\n<<: *a", "line 1: unknown setting 'top_kk'"),
        ("a: &a {top_k: 1}", "unknown setting 'a'"),
        ("model: []", "line 1: invalid model"),
        ("drafter: model", "needs a draft_model"),
        ("categories: [poetry]", "has no category 'poetry'"),
        ("context_length: 3", "context_length must be more"),
        ("context_length: 1000000", "beyond the model's"),
        ("record: 3\nblock_size: 1", "nothing to record"),
        ("record: 3\ntemperature: 1\nverifier: block", "only the coupled verifier"),
        ("repeats: 10000\nblock_size: [2, 3, 4]", "the limit is 1,000,000"),
        pytest.param("a: &a 1\n" * 10**4, "is over 64 KiB", id="oversized"),
        pytest.param(f"top_k: &a {list(range(1, 999))}\nthreads: *a\nmax_tokens: *a", "limit is 1,000", id="grid"),
        pytest.param(f"block_size: {nested(40)}", "invalid block_size", id="bomb in an axis"),
        pytest.param(f"siblings: {nested(40)}", "invalid siblings", id="bomb in a path"),
        pytest.param(BOMB + "block_size: *a59", "unknown setting", id="alias bomb"),
    ],
)
def test_bad_configs(command, tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    assert words in command("mtp-bench", "c.yaml").error
    assert not (tmp_path / "results").exists()


def test_the_bundled_prompts():
    prompts = read_prompts(BUNDLED)
    assert len({prompt.content for prompt in prompts}) == 24 and len({prompt.category for prompt in prompts}) == 4


@needs_shared
def test_spec_bench():
    path = SHARED / "prompts/spec-bench.jsonl"
    assert Counter(len(prompt.later_turns) for prompt in read_prompts(path)) == {0: 400, 1: 80}
    sample = Counter(
        p.category for p in chosen_prompts(read_prompts(path), path, load_config(None, {"sample": 48})).values()
    )
    assert sorted(sample.values()) == [1] * 8 + [8] * 5


@given(st.lists(st.sampled_from("aaaabbcd"), min_size=1, max_size=60), st.integers(1, 70), st.integers(0, 9))
def test_a_stratified_sample_has_every_category_in_proportion(categories, count, seed):
    chosen, sizes = stratified(categories, count, seed), Counter(categories)
    assert chosen == sorted(set(chosen)) == stratified(categories, count, seed)
    assert len(chosen) == min(count, len(categories))
    found = Counter(categories[index] for index in chosen)
    assert len(found) == min(count, len(sizes))
    assert all(abs(found[name] - size * len(chosen) / len(categories)) < len(sizes) for name, size in sizes.items())


def test_a_prompt_that_is_too_long_is_refused_by_its_line(command, tmp_path):
    (tmp_path / "p.txt").write_text("a\n" + "1" * 5000)
    assert "line 2: the prompt has" in command("mtp-bench", "--prompts", "p.txt").error


@given(
    st.lists(
        st.sampled_from(
            [
                "block_size",
                "siblings",
                "model",
                ":",
                " ",
                "\n",
                "[",
                "]",
                "{",
                "}",
                "3",
                "&a",
                "*a",
                "<<",
                "?",
                "~",
                "!!set",
                "2001-13-01",
            ]
        )
    )
)
def test_any_yaml_loads_or_is_refused(tmp_path_factory, words):
    path = tmp_path_factory.mktemp("config") / "c.yaml"
    path.write_text(" ".join(words))
    with contextlib.suppress(MtpError):
        assert load_config(path, {}).format_version == 1
