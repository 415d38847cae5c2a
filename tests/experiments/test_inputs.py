"""Configs and prompt files, as people write and save them."""

import contextlib
import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from environment import ROOT, SHARED, needs_shared
from mtp import MtpError
from mtp_experiments.config import load_config
from mtp_experiments.prompts import BUNDLED, read_prompts


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert load_config(path, {}).block_size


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
    assert (config.block_size, config.repeats, config.head) == ((2, 3), 5, "org/name@v1")
    assert (config.prompts, config.model) == (str(tmp_path / "é.txt"), str(tmp_path / "local"))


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
    assert len(read_prompts(SHARED / "prompts/spec-bench.jsonl")) == 480


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffOne, é\r\n\r\nTwo\r\n"),
        ("p.JSONL", '\ufeff{"Prompt": "One, é"}\r\n\r\n{"turns": ["Two", "Later"]}'),
        ("p.csv", 'Title\n\nid,PROMPT \n1,"One, é"\n,\n2,Two\n'),
        ("p.tsv", "prompt\nOne, é\nTwo\n"),
        ("p.csv", "prompt;note\nOne, é;x\nTwo;\n"),
    ],
)
def test_prompt_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == ["One, é", "Two"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.txt", "\n\n", "holds no prompts"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ""}', "line 2: there is no prompt"),
        ("p.jsonl", '{"prompt": "a"', "line 1: invalid JSON"),
        ("p.csv", 'prompt\n"One\nTwo', "check its quotes"),
        ("p.csv", "question\nWhy?", "no `prompt` column"),
        ("p.csv", "category,prompt\na,One, two", "line 2: more cells"),
        pytest.param("p.txt", "a\n" + "1" * 5000, "line 2: the prompt has", id="too long"),
    ],
)
def test_bad_prompt_files(command, tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    assert words in command("mtp-bench", "--prompts", name).error


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).map(str.strip).filter(bool),
        min_size=1,
    )
)
def test_any_text_survives_json_lines_and_csv(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("prompts")
    (folder / "p.jsonl").write_text(
        "\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in texts), "utf-8"
    )
    with (folder / "p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("category", "prompt"), *(("c", text) for text in texts)])
    for name in ("p.jsonl", "p.csv"):
        assert [prompt.content for prompt in read_prompts(folder / name)] == texts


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
