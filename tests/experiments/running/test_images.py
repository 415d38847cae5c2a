"""Prompt sets with images: how they are read, and sweeps over them."""

import json
import shutil

import pandas as pd
import pytest
import yaml

import mtp
from mock_server import mock_server
from mtp.prompt_files import as_json_lines, read_json_lines, read_prompts
from mtp.prompt_files.images import ImageFiles
from mtp_experiments import read_trials, run_sweep
from seeing import PAD, asking, encoded, picture

WIDE, TALL = picture(170, 90), picture(70, 130, 1)
pytestmark = pytest.mark.filterwarnings("ignore:.*accept")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set/pictures").mkdir(parents=True)
    WIDE.save(folder / "wide.png")
    TALL.save(folder / "tall.png")
    return folder.parent


def written(folder, *records):
    (path := folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def inlined(path):
    return [ImageFiles(path).inlined(prompt.messages) for prompt in read_prompts(path)]


def test_each_way_to_give_an_image_is_read_alike(folder):
    wide, wanted = "pictures/wide.png", asking(WIDE, "What?")
    path = written(
        folder,
        {"messages": wanted},
        {"messages": asking({"type": "image", "image": wide}, "What?")},
        {"messages": asking({"type": "image_url", "image_url": {"url": (folder / wide).as_uri()}}, "What?")},
        {"messages": asking({"type": "image"}, "What?"), "images": [wide]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A"}], "image": wide},
        {"prompt": "What?", "Image": " pictures\\wide.png "},
    )
    assert inlined(path) == [wanted] * 6
    (folder / "a.csv").write_text(f'question;images\nWhat?;"[""{wide}""]"\nWhat?;{wide}\n')
    assert inlined(folder / "a.csv") == [wanted] * 2
    pd.DataFrame([{"question": "What?", "image": {"bytes": encoded(WIDE), "path": "x.png"}}]).to_parquet(
        folder / "a.parquet"
    )
    assert inlined(folder / "a.parquet") == [wanted] and read_prompts(folder / "a.parquet")[0].fields is None
    [given] = read_json_lines(as_json_lines([{"messages": asking({"image": encoded(WIDE)}, "What?")}], "them"), "them")
    assert ImageFiles(None).inlined(given.messages) == wanted and len(given.text) < 200


def test_a_field_that_holds_no_image_leaves_the_prompt_as_text(folder):
    records = [
        {"prompt": "What?", "image": value} for value in ("python:3.11", "", None, 3, "https://example.org/a.png")
    ]
    with pytest.warns(mtp.MtpWarning, match="line 5: `image` is not sent"):
        assert [prompt.content for prompt in read_prompts(written(folder, *records))] == ["What?"] * 5


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "What?", "image": "gone.png"}, "cannot read the image"),
        ({"messages": asking({"image": "prompts.jsonl"})}, "is damaged"),
        ({"messages": asking({"image": "https://example.org/a.png"})}, "is not fetched"),
        ({"prompt": "<image> <image>", "image": "pictures/wide.png"}, "2 image parts name no image, and 1 are given"),
        ({"prompt_ids": [1], "image": "pictures/wide.png"}, "cannot hold `image`"),
        ({"prompt": "What?", "image": "pictures/wide.png"}, "has no vision tower"),
    ],
)
def test_a_bad_image_stops_a_sweep_before_it_starts(command, folder, record, words):
    error = command("mtp-bench", "--prompts", written(folder, {"prompt": "Hi"}, record), "--out", "run").error
    assert "prompts.jsonl, line 2: " in error and words in error and not (folder.parent / "run").exists()


def test_a_sweep_measures_images_keeps_them_and_resumes_only_on_the_same(seeing_model, folder, tmp_path):
    records = [{"turns": ["What?", "Why?"], "images": ["pictures/wide.png", "pictures/tall.png"]}, {"prompt": "What?"}]
    settings = {"model": seeing_model(), "prompts": written(folder, *records), "max_tokens": 6, "backend": "cpu"}
    settings |= {"head_wiring": ["auto", "placeholders"], "block_size": 3, "out": tmp_path / "run"}
    run_sweep(**settings)
    trials = read_trials(tmp_path / "run")
    wanted = mtp.generate(mtp.load(seeing_model(), backend="cpu"), asking(WIDE, TALL, "What?"), max_tokens=6)
    assert set(trials.status) == {"ok"} and set(zip(trials.prompt_index, trials.image_tokens, strict=True)) == {
        (0, 23),
        (1, 0),
    }
    assert {tuple(ids) for ids in trials.query("prompt_index == 0 and turn == 0").token_ids} == {
        tuple(wanted.token_ids)
    }
    assert trials.prompt.str.len().max() < 300

    run_sweep(**settings)
    assert len(read_trials(tmp_path / "run")) == len(trials)
    picture(170, 90, 2).save(folder / "pictures/wide.png")
    with pytest.raises(mtp.MtpError, match="set of prompts"):
        run_sweep(**settings)
    shutil.rmtree(folder)
    run_sweep(tmp_path / "run/config.yaml", out=tmp_path / "again")
    assert sorted(read_trials(tmp_path / "again").text) == sorted(trials.text)
    assert len(yaml.safe_load((tmp_path / "again/config.yaml").read_text())["pinned"]) == 1


def test_padding_quality_and_batches_see_the_image(seeing_model, folder, tmp_path):
    path = written(folder, *({"prompt": "What is it?", "image": f"pictures/{name}.png"} for name in ("wide", "tall")))
    settings = {"model": seeing_model(), "prompts": path, "max_tokens": 4, "backend": "cpu", "block_size": 1}
    run_sweep(**settings, context_length=60, batch_size=2, out=tmp_path / "padded")
    assert {(len(ids), list(ids).count(PAD)) for ids in read_trials(tmp_path / "padded").prompt_ids} == {
        (60, 15),
        (60, 8),
    }
    run_sweep(**settings, max_image_tokens=[40, 8], quality=True, out=tmp_path / "scaled")
    scaled = read_trials(tmp_path / "scaled").query("max_image_tokens == 8").sort_values("prompt_index")
    assert list(scaled.image_tokens) == [6, 8] and scaled.kl.iloc[0] > 1e-4 and scaled.kl.iloc[1] == 0


@pytest.mark.thorough
def test_another_process_and_a_server_are_sent_the_images(seeing_model, folder, tmp_path):
    path = written(folder, {"prompt": "What?", "image": "pictures/wide.png"})
    settings = {"prompts": path, "max_tokens": 4, "block_size": 1}
    run_sweep(**settings, model=seeing_model(), backend="cpu", fresh_process=True, out=tmp_path / "apart")
    assert list(read_trials(tmp_path / "apart").image_tokens) == [15]
    with mock_server("openai", 0) as mock:
        run_sweep(**settings, servers=[{"name": "mock", "url": mock.url}], out=tmp_path / "served")
    assert mock.requests[-1]["messages"] == asking(WIDE, "What?")
